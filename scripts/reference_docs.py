"""Writes docs/settings.md and docs/components.md from the code."""

from pathlib import Path

from kfp_finetune import components
from kfp_finetune.settings import GROUPS, Settings, parameters

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- Everything below is written by `make generate`. -->\n"


def table(heading: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [heading, ("---",) * len(heading), *rows]
    return "".join(f"| {' | '.join(' '.join(cell.split()) for cell in line)} |\n" for line in lines)


def settings_reference() -> str:
    text = ""
    for group in GROUPS:
        rows = []
        for parameter in parameters.signature_of(group.model_fields):
            required = parameter.default is parameter.empty
            default = "required" if required else f"`{parameter.default}`".replace("``", "empty")
            rows.append((f"`{parameter.name}`", default, parameters.parameter_help(parameter.name)))
        text += f"\n## {group.__doc__}\n\n{table(('Name', 'Default', 'Meaning'), rows)}"
    return text


def components_reference() -> str:
    text = ""
    for name in components.__all__:
        if spec := getattr(getattr(components, name), "component_spec", None):
            inputs = {key: " ".join(io.description.split()) for key, io in spec.inputs.items()}
            settings = [
                key
                for key in Settings.model_fields
                if inputs.get(key) == parameters.parameter_help(key)
            ]
            rows = [(f"`{key}`", "in", inputs[key]) for key in inputs if key not in settings]
            rows += [(f"`{key}`", "out", io.description) for key, io in spec.outputs.items()]
            listed = ", ".join(f"`{key}`" for key in settings)
            listed = "all" if len(settings) == len(Settings.model_fields) else listed
            text += f"\n## {name}\n\n{spec.description}\n\n{table(('Name', '', 'Meaning'), rows)}"
            text += f"\n[Settings](settings.md): {listed}.\n" if listed else ""
    return text


def pages() -> dict[Path, str]:
    """Return each page's text: its present introduction, then the generated reference."""
    references = {"settings.md": settings_reference(), "components.md": components_reference()}
    return {
        DOCS / name: (DOCS / name).read_text().partition(MARK)[0] + MARK + reference
        for name, reference in references.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
