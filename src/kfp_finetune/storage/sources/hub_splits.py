"""Finding the files of a Hub dataset that make up one split of one subset.

The ``configs`` in the dataset card decide. Without them, the Hub's naming conventions apply: a
subset is a top-level folder, and a split is a word in a file's path. The Hub's own conversion to
Parquet has no card, and a folder for each split.
"""

import re
from typing import Any

from fsspec.utils import glob_translate

from kfp_finetune.core.logs import log
from kfp_finetune.errors import SourceError, suggestion

DATA_FILE = re.compile(
    r"\.(csv|tsv|jsonl?|ndjson|parquet|arrow|xlsx)(\.(?:gz|zstd?|bz2|xz))?$", re.IGNORECASE
)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_HELD_OUT = ("validation", "test")
_SHARD = re.compile(r"(?:^|/)(?!data-|part-)(\w+)-\d{5}-of-\d{5}")
_CONVERSION = "refs/convert/parquet"
_CONVERTED = re.compile(r"(?P<subset>[^/]+)/(partial-)?(?P<split>[\w.]+)(-part\d+)?/\d{4}\.parquet")


def is_conversion(revision: str, names: list[str]) -> bool:
    """Return whether a revision with some files is the Hub's conversion of a dataset to Parquet.

    One that is named by its commit is known by having no other file, not even a card.
    """
    if revision == _CONVERSION:
        names = [name for name in names if DATA_FILE.search(name)]
    return all(name.startswith(".") or _CONVERTED.fullmatch(name) for name in names)


def split_files(
    uri: str,
    names: list[str],
    card: dict[str, Any],
    subset: str,
    split: str | None,
    *,
    converted: bool = False,
) -> list[str]:
    """Return the files of a split. ``split=None`` asks for the one meant for evaluation."""
    data = [name for name in names if DATA_FILE.search(name) and not name.endswith(_METADATA)]
    if not data:
        raise SourceError(
            f"{uri} has no CSV, JSON or Parquet files. If it is built by a script, use the "
            f"Hub's own conversion: {uri.partition('@')[0]}@{_CONVERSION}."
        )
    if converted:
        splits = _converted_splits(uri, data, subset)
    elif configs := card.get("configs"):
        splits = _declared_splits(uri, data, configs, subset)
    else:
        splits = _named_splits(_subset_folder(uri, data, subset))
    if split is None:
        held_out = (_folder_for(name, splits) if converted else name for name in _HELD_OUT)
        split = next((name for name in held_out if name in splits), None)
        split = split or (next(iter(splits)) if len(splits) == 1 else "validation")
    elif converted:
        split = _folder_for(split, splits)
    if not splits.get(split):
        raise SourceError(
            f"{uri} has no split {split}; it has: {', '.join(splits)}. "
            f"Name one in dataset_split or eval_split.{suggestion(split, splits)}"
        )
    formats = sorted(
        {match[1].lower() for name in splits[split] if (match := DATA_FILE.search(name))}
    )
    if len(formats) > 1:
        raise SourceError(
            f"The split {split} of {uri} has {' and '.join(formats)} files, which may be copies of "
            f"each other. Name the file or folder that you want, such as {uri}/{splits[split][0]}."
        )
    if converted and "/partial-" in splits[split][0]:
        log.warning(
            "The Hub has converted only the first 5 GB of the split %s of %s, so the rest of its "
            "rows is left out. To have them all, export the dataset with the library datasets.",
            split,
            uri,
        )
    return splits[split]


def _subset_error(uri: str, subset: str, available: list[str]) -> SourceError:
    problem = f"has no subset {subset}" if subset else "has several subsets"
    return SourceError(
        f"{uri} {problem}. Set dataset_subset to one of: {', '.join(available) or '(none)'}."
        f"{suggestion(subset, available)}"
    )


def _declared_splits(
    uri: str, data: list[str], configs: list[dict[str, Any]], subset: str
) -> dict[str, list[str]]:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    defaults = [name for name, config in by_name.items() if config.get("default")]
    if len(by_name) == 1:
        defaults = list(by_name)
    chosen = subset or (defaults[0] if defaults else "default")
    if chosen not in by_name:
        raise _subset_error(uri, subset, list(by_name))
    config = by_name[chosen]
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""

    def matching(patterns: str | list[str]) -> list[str]:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        globs = [glob_translate(folder + pattern.removeprefix("./")) for pattern in patterns]
        return [name for name in data if any(re.match(glob, name) for glob in globs)]

    declared = config.get("data_files")
    if not declared:
        return _named_splits(matching("**"))
    if isinstance(declared, dict):
        return {split: matching(patterns) for split, patterns in declared.items()}
    if isinstance(declared[0], dict):
        return {str(item["split"]): matching(item["path"]) for item in declared}
    return {"train": matching(declared)}


def _converted_splits(uri: str, data: list[str], subset: str) -> dict[str, list[str]]:
    subsets: dict[str, dict[str, list[str]]] = {}
    for file in filter(None, map(_CONVERTED.fullmatch, data)):
        subsets.setdefault(file["subset"], {}).setdefault(file["split"], []).append(file[0])
    chosen = subset or "default"
    if chosen == "default" and len(subsets) == 1:
        (chosen,) = subsets
    if chosen not in subsets:
        raise _subset_error(uri, subset, list(subsets))
    return subsets[chosen]


def _folder_for(split: str, folders: dict[str, list[str]]) -> str:
    """Return the one folder that stands for a split, as ``dev`` does for ``validation``."""
    alike = [folder for folder in folders if split_of(folder) == split]
    if split == "train" and len(folders) == 1 and not any(map(split_of, folders)):
        alike = list(folders)
    return alike[0] if len(alike) == 1 and split not in folders else split


def _subset_folder(uri: str, data: list[str], subset: str) -> list[str]:
    folders = sorted({name.partition("/")[0] for name in data if "/" in name})
    if subset in folders:
        return [name for name in data if name.startswith(f"{subset}/")]
    subsets = [name for name in folders if not split_of(name)]
    if subset not in ("", "default"):
        raise _subset_error(uri, subset, subsets)
    outside = [name for name in data if name.partition("/")[0] not in subsets]
    at_the_top = {_split_in(name) for name in outside if "/" not in name} - {None}
    # A single folder may hold the splits that the top lacks, but not a second copy of one.
    if len(subsets) < 2 and at_the_top.isdisjoint(map(_split_in, set(data) - set(outside))):
        return data
    if not at_the_top:
        raise _subset_error(uri, "", subsets)
    # Beside a train.jsonl at the top, folders that name no split hold something else than rows.
    if not subset and any(map(_split_in, set(data) - set(outside))):
        raise _subset_error(uri, "", ["default", *subsets])
    return outside


def _named_splits(data: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in data:
        if split := _split_in(name):
            splits.setdefault(split, []).append(name)
    return splits or {"train": data}


def _split_in(name: str) -> str | None:
    shard = _SHARD.search(name)
    return shard[1] if shard else split_of(name)


def split_of(path: str) -> str | None:
    """Return the split that a path names. The file's name takes precedence over its folders."""
    for part in reversed(path.lower().split("/")):
        for split, words in _SPLIT_WORDS.items():
            if re.search(rf"(?<![a-z])({words})(?![a-z])", part):
                return split
    return None
