"""Imports point one way."""

import ast

import pytest
from support.processes import ROOT

SOURCE = ROOT / "src/kfp_finetune"
ABOVE_THE_LIBRARY = {"components", "pipelines", "cli", "client"}
BASE = {
    "machine",
    "credentials",
    "errors",
    "logs",
    "hashing",
    "locations",
    "processes",
    "records",
    "control",
    "settings",
}
ONLY = {
    "settings": BASE,
    "storage": BASE,
    "data": BASE | {"storage"},
    "models": BASE | {"storage", "data"},
    "launch": BASE | {"storage"},
}


def imports(part):
    """The top-level modules, ours without their package, that a part of the package imports."""
    found = set()
    for path in (
        (SOURCE / part).rglob("*.py") if (SOURCE / part).is_dir() else [SOURCE / f"{part}.py"]
    ):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (
                    f"{prefix}{alias.name}".removeprefix("kfp_finetune.") for alias in node.names
                )
                found |= {name.partition(".")[0] for name in names}
    return found - {part}


PARTS = {path.stem for path in SOURCE.glob("[a-z]*") if path.suffix in ("", ".py")}


@pytest.mark.parametrize("part", sorted(PARTS))
def test_a_part_imports_only_what_lies_below_it(part):
    used = imports(part)

    assert used & PARTS <= ONLY.get(part, PARTS)
    assert part in ABOVE_THE_LIBRARY or not used & (ABOVE_THE_LIBRARY | {"kfp"})
    assert part != "components" or not used & {"pipelines", "cli", "client"}
    assert part == "models" or "torchtune" not in used
    assert part in ("launch", "settings") or "kubernetes" not in used
