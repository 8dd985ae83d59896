"""Translating ``dataset`` and ``dataset_val`` of a torchtune config."""

import os
import re
from dataclasses import dataclass
from typing import Any

from kfp_finetune.errors import SettingsError
from kfp_finetune.settings.data import ALPACA_TEMPLATE
from kfp_finetune.settings.torchtune_keys import Translation

_INPUT_OUTPUT = {"input": "input", "output": "output"}
_BUILDERS: dict[str, tuple[str, str | None]] = {
    "alpaca_dataset": ("alpaca", "tatsu-lab/alpaca"),
    "alpaca_cleaned_dataset": ("alpaca", "yahma/alpaca-cleaned"),
    "instruct_dataset": ("pairs", None),
    "grammar_dataset": ("pairs", "liweili/c4_200m"),
    "samsum_dataset": ("pairs", "Samsung/samsum"),
    "chat_dataset": ("chat", None),
    "slimorca_dataset": ("chat", "Open-Orca/SlimOrca-Dedup"),
    "text_completion_dataset": ("text", None),
}
"""For each builder: the kind of its rows, and its default source."""
_FILE_SOURCES = ("json", "csv", "parquet", "arrow", "text")
_TEXT_UNITS = {"line": "line", "paragraph": "paragraph", "document": "file"}
_WHOLE_SPLIT = r"[\w.-]+"
_LEADING_SHARE = rf"({_WHOLE_SPLIT})\[0?:(\d\d?)%\]"


@dataclass(frozen=True)
class _Source:
    """The arguments of ``datasets.load_dataset``, in our terms."""

    location: str
    subset: str
    split: str
    text_unit: str


def translate_dataset(found: Translation) -> None:
    """Translate the training rows, and the validation rows if torchtune would evaluate on them."""
    left = found.left
    if left.pop("dataset", None) and "dataset" not in found.flags:
        raise SettingsError(
            "dataset is a list of datasets, which cannot be honoured. Give --dataset a folder or a "
            "glob that has their files."
        )
    builder, source = _source(found, "dataset")
    # A copy is read, because the keys of a dataset_val that is never evaluated on are not needed.
    is_share = re.fullmatch(_LEADING_SHARE, source.split)
    rest = _source(Translation(dict(left), {}), "dataset_val")[1] if is_share else None
    validation = _validation_source(found, builder)
    if source.location:
        found.settings["dataset"] = source.location
    if "dataset" not in found.flags:  # Otherwise, these describe a dataset that is not read.
        _split(found, source, rest)
        if source.subset:
            found.settings["dataset_subset"] = source.subset
        if source.text_unit:
            found.settings["text_unit"] = source.text_unit
        if encoding := left.get("dataset.encoding"):
            found.settings["encoding"] = encoding
    left.pop("dataset.encoding", None)
    if validation and not {"eval_dataset", "eval_split", "eval_subset"} & set(found.flags):
        _evaluation_set(found, source, validation)
    _columns(found, builder)
    _messages(found, builder)


def _source(found: Translation, part: str) -> tuple[str, _Source]:
    """Give the builder's name, and where its rows are."""
    builder = found.component(
        part,
        rf"torchtune\.datasets\.({'|'.join(_BUILDERS)})",
        f"the builders that are read are {', '.join(_BUILDERS)}. Remove it with ~{part}, and give "
        f"--{'dataset' if part == 'dataset' else 'eval-dataset'}",
    ).rpartition(".")[2]

    def pop(key: str, default: Any = None) -> Any:
        value = found.left.pop(f"{part}.{key}", None)
        return default if value is None else value

    source = str(pop("source", _BUILDERS[builder][1] if builder else None) or "")
    split, subset, files = str(pop("split", "train")), str(pop("name", "")), pop("data_files")
    name, bracket, rows = split.partition("[")
    if by_split := found.section(f"{part}.data_files"):
        if (files := by_split.get(f"{part}.data_files.{name}")) is None:
            raise SettingsError(f"{part}.data_files has no split {name}. Correct {part}.split.")
        split = f"train{bracket}{rows}"  # Files that are named alone are the split train.
    files = files[0] if isinstance(files, list) and len(files) == 1 else files
    flag = "dataset" if part == "dataset" else "eval_dataset"
    if isinstance(files, list) and flag not in found.flags:
        found.refuse(
            f"{part}.data_files", "a list", "a dataset has one location", "Give a folder or a glob"
        )
    root = "" if source in _FILE_SOURCES else source
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", root) and not os.path.exists(root):
        revision = pop("revision")
        root = f"hf://{root}@{revision}" if revision else f"hf://{root}"
    paths = [str(path) for path in (root, pop("data_dir"), files) if path]
    if paths and "://" in paths[-1]:
        paths = paths[-1:]
    unit = str(pop("sample_by", "line")) if source == "text" else ""
    location = os.path.join(*paths) if paths else ""
    return builder, _Source(location, subset, split, _TEXT_UNITS.get(unit, unit))


def _validation_source(found: Translation, builder: str) -> _Source | None:
    """Give the rows of ``dataset_val``. torchtune uses them only with ``run_val_every_n_steps``."""
    left = found.left
    if left.get("run_val_every_n_steps") is None or not left.get("dataset_val._component_"):
        return None
    own_builder, source = _source(found, "dataset_val")
    if builder and _BUILDERS[own_builder][0] != _BUILDERS[builder][0]:
        cause = "both datasets are read in the same way"
        found.refuse("dataset_val._component_", own_builder, cause, f"Use {builder}")
    for key, value in found.section("dataset_val").items():
        twin = key.replace("dataset_val", "dataset", 1)
        is_layout = not key.endswith((".packed", ".conversation_style", ".train_on_input"))
        if is_layout and value != left.get(twin):
            cause = "both datasets are read in the same way"
            found.refuse(key, value, cause, f"Give it the value of {twin}")
    return source


def _split(found: Translation, source: _Source, rest: _Source | None) -> None:
    """Read a whole split. A share is read only if ``dataset_val`` holds the other rows out.

    Without that, the other rows may be someone's test set, which must not be learned.
    """
    name = source.split
    if "dataset_split" in found.flags:
        return
    if not re.fullmatch(_WHOLE_SPLIT, name):
        share = re.fullmatch(_LEADING_SHARE, name)
        has_eval_set = any(map(found.flags.get, ("eval_dataset", "eval_split", "eval_subset")))
        if not (share and rest and _is_the_rest(source, rest)) or has_eval_set:
            found.refuse(
                "dataset.split",
                name,
                "rows are not chosen by their position",
                "Name a whole split; eval_fraction holds rows out, and max_steps shortens a run",
            )
            return
        name, held_out = share[1], 100 - int(share[2])
        found.settings["eval_fraction"] = held_out / 100
        if "eval_fraction" not in found.flags:
            found.differences["dataset.split"] = (
                f"{held_out} percent of the rows are held out, but chosen by their content and "
                "not from the end"
            )
    if name != "train":
        found.settings["dataset_split"] = name


def _is_the_rest(source: _Source, validation: _Source) -> bool:
    """Whether the two are as ``train[:95%]`` and ``train[95%:]`` of one dataset."""
    rest = re.sub(r"\[0?:(\d+%)\]$", r"[\1:]", source.split)
    is_same_dataset = (source.location, source.subset) == (validation.location, validation.subset)
    return is_same_dataset and source.split != rest == validation.split


def _evaluation_set(found: Translation, source: _Source, validation: _Source) -> None:
    is_replaced = "dataset" in found.flags and validation.location == source.location
    if is_replaced or _is_the_rest(source, validation):
        return
    if not re.fullmatch(_WHOLE_SPLIT, validation.split):
        found.refuse(
            "dataset_val.split",
            validation.split,
            "rows are not chosen by their position",
            "Name a whole split, or remove ~dataset_val to have rows held out",
        )
        return
    found.settings["eval_dataset"] = validation.location
    if validation.subset:
        found.settings["eval_subset"] = validation.subset
    is_repository = re.fullmatch(r"hf://[^/]+(/[^/]+)?", validation.location)
    if is_repository or validation.split != "train":
        found.settings["eval_split"] = validation.split


def _columns(found: Translation, builder: str) -> None:
    left, settings = found.left, found.settings
    kind = _BUILDERS[builder][0] if builder else ""
    mapped = {
        key.rpartition(".")[2]: column
        for key, column in found.section("dataset.column_map").items()
        if column
    }
    if kind in ("pairs", ""):
        default = {"input": "dialogue", "output": "summary"} if "samsum" in builder else {}
        sides = _INPUT_OUTPUT | default
        sides = {side: str(mapped.pop(side, column)) for side, column in sides.items()}
        # torchtune reads these two alone. A dataset that replaces the config's may have others.
        if sides != _INPUT_OUTPUT or (kind and "dataset" not in found.flags):
            settings |= {"prompt_column": sides["input"], "response_column": sides["output"]}
    elif kind == "alpaca" and "dataset" not in found.flags:
        answer = str(mapped.pop("output", "output"))
        settings |= {"prompt_template": ALPACA_TEMPLATE, "response_column": answer}
    if column := left.pop("dataset.column", "text" if kind == "text" else None):
        settings["text_column"] = str(column)

    turns = {"dataset.conversation_column": left.pop("dataset.conversation_column", None)}
    turns["dataset.column_map.conversations"] = mapped.pop("conversations", None)
    for key, column in turns.items():
        if column not in (None, "messages", "conversations"):
            cause = "turns are read from messages or conversations"
            found.refuse(key, column, cause, "Rename the column")
    for role, column in mapped.items():
        if kind != "alpaca" or role != column:
            found.refuse(
                f"dataset.column_map.{role}",
                column,
                "that column cannot be renamed",
                "Remove it with ~dataset.column_map, and give --prompt-column or "
                "--prompt-template, and --response-column",
            )


def _messages(found: Translation, builder: str) -> None:
    """Translate the system message, and whether the prompts are learned."""
    left, settings = found.left, found.settings
    kind = _BUILDERS[builder][0] if builder else ""
    # The alpaca builders alone learn the prompts unless they are told not to.
    is_default = kind == "alpaca" and "dataset" not in found.flags
    if left.pop("dataset.train_on_input", is_default):
        settings["train_on_input"] = True
    if (system := left.pop("dataset.new_system_prompt", None)) is None:
        return
    settings["system_prompt"] = system
    if kind not in ("pairs", "alpaca") or "dataset" in found.flags:  # Others have no such message.
        settings["row_system_prompt"] = "drop"
    if settings.get("train_on_input") and "train_on_input" not in found.flags:
        found.refuse(
            "dataset.train_on_input",
            True,
            "new_system_prompt would be learned too, and torchtune masks it",
            "Set dataset.train_on_input=False, or give --train-on-input to learn it",
        )
