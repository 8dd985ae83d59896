"""Settings from a YAML file, ours or torchtune's, with overrides and flags on top."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from kfp_finetune.core.logs import log
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings.base import is_structured, unknown_setting
from kfp_finetune.settings.groups import Settings
from kfp_finetune.settings.jobs import ScaleSettings
from kfp_finetune.settings.overrides import COMPONENT, REFERENCE, flatten, overridden
from kfp_finetune.settings.torchtune_config import translate
from kfp_finetune.settings.training import ScheduleSettings

_COMPONENT = re.compile(r"(torch|torchtune|torchao|bitsandbytes)(\.\w+){2,}")
_WHOLE_CONFIG = {f"model.{COMPONENT}", "checkpointer.checkpoint_dir"}
"""Overrides that give both of these stand for a file."""


def read_config(
    path: Path | None, overrides: Sequence[str] = (), flags: Mapping[str, object] | None = None
) -> dict[str, object]:
    """Read ``name: value`` lines, or a torchtune config.

    Args:
        path: The file, if there is one.
        overrides: ``key=value`` in torchtune's names or ours, and ``~key`` to remove a key.
        flags: Settings that win over both.
    """
    document = _compose(path) if path else None
    torchtune_config: dict[str, Any] = {}
    ours: dict[str, object] = {}
    if path and document and _is_torchtune(document):
        try:
            torchtune_config = flatten(yaml.safe_load(path.read_bytes()))
        except yaml.YAMLError:
            raise SettingsError(f"{path} holds tags that plain YAML lacks; remove them.") from None
    elif document:
        ours = _settings(document, str(path))
    has_file = bool(torchtune_config)
    given = dict(pair.split("=", 1) for pair in overrides if _is_our_setting(pair))
    flags = given | dict(flags or {})
    # A name that both have, such as epochs, must also reach the keys that refer to it.
    only_ours = given.keys() - torchtune_config.keys()
    theirs = [
        pair
        for pair in overrides
        if not (_is_our_setting(pair) and pair.partition("=")[0] in only_ours)
    ]
    variables = REFERENCE.findall(str([torchtune_config, theirs]))
    torchtune_config = overridden(torchtune_config, theirs)
    if not torchtune_config:
        return ours | flags

    scale = ScaleSettings.from_values(ours | flags)
    found = translate(
        torchtune_config,
        ours=ours,
        flags=flags,
        ranks=scale.num_nodes * scale.processes,
        rows=ScheduleSettings.from_values(ours | flags).rows_per_step(scale.gpus),
        is_whole=has_file or torchtune_config.keys() >= _WHOLE_CONFIG,
        variables=variables,
    )
    if "batch_size" in found.settings and "batch_size" not in torchtune_config:
        flags.pop("batch_size", None)  # translate has multiplied it by the accumulation steps.
    if found.not_needed:
        sections = r"(profiler|_files|_val)\..*"
        names = dict.fromkeys(re.sub(sections, r"\1", key) for key in found.not_needed)
        log.info("Not used, since they do not change the trained model: %s.", ", ".join(names))
    for key, instead in found.differences.items():
        log.warning("%s is not honoured as torchtune would: %s.", key, instead)
    return ours | found.settings | flags


def _is_torchtune(document: yaml.MappingNode) -> bool:
    parts = (node for _, node in document.value if isinstance(node, yaml.MappingNode))
    return any(key.value == COMPONENT for part in parts for key, _ in part.value)


def _is_our_setting(override: str) -> bool:
    key, equals, value = override.partition("=")
    is_component = key in ("model", "dataset", "optimizer") and _COMPONENT.fullmatch(value)
    is_torchtune_key = key == "batch_size" or is_component or value.lower() in ("null", "none")
    return bool(equals) and key in Settings.model_fields and not is_torchtune_key


def _compose(path: Path) -> yaml.MappingNode | None:
    try:
        document = yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader)
    except OSError as error:
        raise SettingsError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SettingsError(f"{path}, line {line}: not valid YAML ({error.problem}).") from None
    except yaml.YAMLError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as such.") from None
    if document is not None and not isinstance(document, yaml.MappingNode):
        raise SettingsError(f"{path} must hold lines of the form 'name: value'.")
    return document


def _settings(document: yaml.MappingNode, path: str) -> dict[str, object]:
    """Read values as text, as flags are read, and leave their types to the settings.

    YAML's own guesses would turn the column name ``no`` into a boolean, and ``010`` into 8.
    """
    values: dict[str, object] = {}
    places = [(str(k.value), f"{path}, line {k.start_mark.line + 1}", v) for k, v in document.value]
    known = Settings.model_fields
    if unknown := [f"{at}: {unknown_setting(n, known)}" for n, at, _ in places if n not in known]:
        raise SettingsError("\n".join(unknown))  # All at once, since it may be another tool's file.
    for name, where, node in places:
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
