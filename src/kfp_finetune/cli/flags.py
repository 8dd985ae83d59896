"""Settings as command-line flags."""

import argparse
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn, get_origin

from pydantic.fields import FieldInfo

from kfp_finetune.cli.help import brief_help
from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings import GROUPS, read_config
from kfp_finetune.settings.base import AUTO, choices, is_switch
from kfp_finetune.settings.other_tools import translation
from kfp_finetune.settings.overrides import OVERRIDE


class Parser(argparse.ArgumentParser):
    """A parser with one-sentence errors, suggestions for mistyped flags, and no abbreviations."""

    is_brief = False
    """Whether ``--help`` has only the usual settings."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(
            r"-\.?\d"
        )  # So that -1e-4 is a value, not a flag.

    def shorten_help(self) -> None:
        """Leave most settings to ``--help-all``."""
        self.is_brief = True
        self.add_argument("--help-all", action=_HelpAll, nargs=0, help="Show every setting.")

    def format_help(self) -> str:
        return brief_help(self, self._actions) if self.is_brief else super().format_help()

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        words = list(sys.argv[1:] if args is None else args)
        if "--serve-args" in words[:-1]:  # Its value looks like a flag.
            index = words.index("--serve-args")
            args = [*words[:index], "=".join(words[index : index + 2]), *words[index + 2 :]]
        parsed, unknown = super().parse_known_args(args, namespace)
        if self.get_default("overrides") is not None:
            parsed.overrides = list(filter(OVERRIDE.fullmatch, unknown))
            unknown = [word for word in unknown if word not in parsed.overrides]
        if unknown:
            name = unknown[0].partition("=")[0]
            flags = [flag[2:] for flag in self._option_string_actions if flag.startswith("--")]
            word, everything = name.lstrip("-"), "--help-all" if self.is_brief else "--help"
            advice = translation(word, as_flag=True) or suggestion(word, flags, "--")
            advice = advice or f" See {self.prog} {everything}."
            kind = "flag" if name.startswith("-") else "argument"
            raise SettingsError(f"{self.prog} has no {kind} {name}.{advice}")
        return parsed, unknown


class _HelpAll(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        parser.is_brief = False
        parser.print_help()
        parser.exit()


class _Joined(argparse.Action):
    """Joins the values of a repeated flag with commas."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest, "")
        setattr(namespace, self.dest, f"{earlier},{values}" if earlier else values)


def _on_repeat(name: str, field: FieldInfo) -> str | type[argparse.Action]:
    """Return the action of a flag: a repeated one adds to a collection, and else replaces."""
    if name == "mix":
        return "append"
    is_joined = (
        name in ("search", "extra_metrics", "benchmarks") or get_origin(field.annotation) is dict
    )
    return _Joined if is_joined else "store"


def add_settings(parser: argparse.ArgumentParser, names: Collection[str], *declared: str) -> None:
    """Add ``--config`` and a flag for each named setting. A flag that is not given sets nothing.

    The settings in ``declared`` get no flag here, because the command declares or omits them
    itself.
    """
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="YAML of 'name: value' settings, or a torchtune config. Arguments such as "
        "optimizer.lr=1e-4 override it, and flags win.",
    )
    parser.set_defaults(setting_names=names, overrides=[])
    for group in GROUPS:
        section = parser.add_argument_group(group.__doc__)
        for name, field in group.model_fields.items():
            if name not in names or name in declared:
                continue
            default = AUTO if field.default is None else field.default
            note = "" if field.is_required() or default in ("", [], {}) else f" Default: {default}."
            section.add_argument(
                f"--{name.replace('_', '-')}",
                action=_on_repeat(name, field),
                default=argparse.SUPPRESS,
                nargs="?" if is_switch(field) else None,
                const=True if is_switch(field) else None,
                metavar="|".join(choices(field)) or name.rpartition("_")[2].upper(),
                help=f"{field.description}{note}".replace("%", "%%"),
            )


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return a command's settings: those of its config file, overridden by its flags."""
    names = arguments.setting_names
    flags = {name: value for name, value in vars(arguments).items() if name in names}
    values = read_config(arguments.config, arguments.overrides, flags)
    return {name: value for name, value in values.items() if name in names}
