"""Finding the files of a Hub dataset that make up one split of one subset.

The ``configs`` in the dataset card decide. Without them, the Hub's naming conventions apply: a
subset is a top-level folder, and a split is a word in a file's path.
"""

import re
from typing import Any

from fsspec.utils import glob_translate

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
_SHARD = re.compile(r"(?:^|/)(?!data-|part-)(\w+)-\d{5}-of-\d{5}")


def split_files(
    uri: str, names: list[str], card: dict[str, Any], subset: str, split: str | None
) -> list[str]:
    """Return the files of a split. ``split=None`` asks for the one meant for evaluation."""
    data = [name for name in names if DATA_FILE.search(name) and not name.endswith(_METADATA)]
    if not data:
        raise SourceError(
            f"{uri} has no CSV, JSON or Parquet files. If it is built by a script, use the "
            f"Hub's own conversion: {uri.partition('@')[0]}@refs/convert/parquet."
        )
    if configs := card.get("configs"):
        splits = _declared_splits(uri, data, configs, subset)
    else:
        splits = _named_splits(_subset_folder(uri, data, subset))
    if split is None:
        split = next((name for name in ("validation", "test") if name in splits), None)
        split = split or (next(iter(splits)) if len(splits) == 1 else "validation")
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


def _subset_folder(uri: str, data: list[str], subset: str) -> list[str]:
    folders = sorted({name.partition("/")[0] for name in data if "/" in name})
    if subset in folders:
        return [name for name in data if name.startswith(f"{subset}/")]
    subsets = [name for name in folders if not split_of(name)]
    if subset not in ("", "default") or len(subsets) > 1:
        raise _subset_error(uri, subset, subsets)
    return data


def _named_splits(data: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in data:
        shard = _SHARD.search(name)
        if split := shard[1] if shard else split_of(name):
            splits.setdefault(split, []).append(name)
    return splits or {"train": data}


def split_of(path: str) -> str | None:
    """Return the split that a path names. The file's name takes precedence over its folders."""
    for part in reversed(path.lower().split("/")):
        for split, words in _SPLIT_WORDS.items():
            if re.search(rf"(?<![a-z])({words})(?![a-z])", part):
                return split
    return None
