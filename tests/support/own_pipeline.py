"""Pipelines as a user writes them, which run on a Kubeflow and on a laptop alike."""

from kfp import dsl

from kfp_finetune import components as ft
from kfp_finetune import pipelines
from kfp_finetune.components._component import IMAGE

own_step = dsl.component(base_image=IMAGE, install_kfp_package=False)


@own_step
def clean(dataset: str, rows: int, cleaned: dsl.Output[dsl.Dataset]):
    from pathlib import Path

    Path(cleaned.path).write_text("".join(Path(dataset).read_text().splitlines(True)[:rows]))


@own_step
def check(model: dsl.Input[dsl.Model], status: str = "succeeded") -> int:
    from pathlib import Path

    from safetensors.numpy import load_file

    assert status == "succeeded", status
    assert Path(model.path).stat().st_size < 1000
    assert Path(model.metadata["adapter"], "adapter_config.json").is_file()
    return len(load_file(f"{model.metadata['location']}/model.safetensors"))


@own_step
def name_for(rate: float) -> str:
    return f"rate-{rate}"


def with_artifacts(pvc_name="kfp-finetune", **launch):
    storage = {"pvc_name": pvc_name}

    @dsl.pipeline
    def cleaned_and_checked(model: str, dataset: str, steps: int = 4):
        with dsl.ExitHandler(ft.clean_up().set_caching_options(False)):
            cleaned = clean(dataset=dataset, rows=40)
            prepared = ft.prepare_dataset(
                dataset_artifact=cleaned.output, model=model, eval_fraction=0.2, **storage
            )
            trained = ft.train(
                model=model,
                data=prepared.outputs["data"],
                max_steps=steps,
                learning_rate=1e-2,
                **storage | launch,
            )
            checked = check(model=trained.outputs["tuned_model_artifact"])
            for task in (cleaned, prepared, trained, checked):
                ft.use_store(task, pvc_name)

    return cleaned_and_checked


def over_learning_rates(rates, pvc_name="kfp-finetune", **settings):
    @dsl.pipeline
    def each_rate(model: str, dataset: str):
        last = ft.use_store(ft.clean_up(), pvc_name)
        with dsl.ExitHandler(last), dsl.ParallelFor(rates) as rate:
            tuned = pipelines.finetune_steps(
                model=model,
                dataset=dataset,
                name=name_for(rate=rate).set_caching_options(False).output,
                learning_rate=rate,
                pvc_name=pvc_name,
                settings=settings,
            ).set_caching_options(False)
            checked = check(model=tuned.outputs["model_artifact"], status=tuned.outputs["status"])
            ft.use_store(checked, pvc_name)

    return each_rate
