"""Writes the YAML of every pipeline and component, beside its source."""

from pathlib import Path

from kfp_finetune import components, pipelines


def compile_all(root: Path) -> list[Path]:
    """Write the files under ``root``, and return their relative paths."""
    compiled = {
        Path("pipelines", f"{name}.yaml"): getattr(pipelines, name) for name in pipelines.FOR_A_SITE
    }
    for name in components.__all__:
        if hasattr(component := getattr(components, name), "component_spec"):
            compiled[Path("components", f"{name}.yaml")] = component
    for path, each in compiled.items():
        (root / path).parent.mkdir(exist_ok=True)
        pipelines.compile_pipeline(each, root / path)
    return list(compiled)


if __name__ == "__main__":
    compile_all(Path(__file__).parents[1])
