"""Settings from a YAML file."""

from pathlib import Path

import yaml

from kfp_finetune.errors import SettingsError
from kfp_finetune.settings.base import is_structured, unknown_setting
from kfp_finetune.settings.groups import Settings


def read_config(path: Path) -> dict[str, object]:
    """Read ``name: value`` lines.

    Values stay text until their setting reads them, as flags do. YAML's own guesses would make
    a boolean of the column name ``no`` and the number 8 of ``010``.
    """
    try:
        document = yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader)
    except OSError as error:
        raise SettingsError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SettingsError(f"{path}, line {line}: not valid YAML ({error.problem}).") from None
    except yaml.YAMLError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as such.") from None
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise SettingsError(f"{path} must hold lines of the form 'name: value'.")

    values: dict[str, object] = {}
    for key, node in document.value:
        name, where = str(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name not in Settings.model_fields:
            raise SettingsError(f"{where}: {unknown_setting(name, Settings.model_fields)}")
        if name in values:
            raise SettingsError(f"{where}: {name} is set twice; keep one.")
        if is_structured(Settings.model_fields[name]) and not isinstance(node, yaml.ScalarNode):
            values[name] = yaml.serialize(node)
        else:
            values[name] = _value(node, f"{where}: {name}")
    return values


def _value(node: yaml.Node, where: str) -> object:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, where) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        raise SettingsError(f"{where} must be one value; put quotes round text with ':' or '{{'.")
    return None if node.tag.endswith(":null") else node.value
