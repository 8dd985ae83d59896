"""A fine-tune between two steps of your own. See docs/guides/your-own-pipeline.md."""

from pathlib import Path

from kfp import dsl, local

from kfp_finetune import components as ft
from kfp_finetune.pipelines import finetune_steps


@dsl.component(base_image="python:3.11-slim")
def hide_numbers(path: str, cleaned: dsl.Output[dsl.Dataset]):
    import re

    with open(path, encoding="utf-8") as source:
        text = re.sub(r"\d{4,}", "NUMBER", source.read())
    with open(cleaned.path, "w", encoding="utf-8") as target:
        target.write(text)


@dsl.component(base_image="python:3.11-slim")
def announce(status: str, model: str):
    print(f"The fine-tune ended as {status}: {model}")


@dsl.pipeline
def cleaned_finetune(path: str, model: str = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"):
    with dsl.ExitHandler(ft.use_store(ft.clean_up())):
        cleaned = ft.use_store(hide_numbers(path=path))
        rows = ft.use_store(ft.download_dataset(dataset_artifact=cleaned.output))
        tuned = finetune_steps(
            model=model,
            dataset=rows.outputs["dataset"],
            prompt_column="message",
            response_column="desk",
            name="cleaned-desks",
            learning_rate=1e-3,
            max_steps=30,
        )
        announce(status=tuned.outputs["status"], model=tuned.outputs["model"])


if __name__ == "__main__":
    local.init(runner=local.SubprocessRunner(use_venv=False))
    cleaned_finetune(path=str(Path(__file__).with_name("bike_shop.csv").absolute()))
