"""Supervised training on the chosen answers of some pairs, then DPO on the pairs, and one gate.

Running this file writes ``sft_then_dpo.yaml``.
"""

from kfp import compiler, dsl

from kfp_finetune import components as ft
from kfp_finetune.pipelines import finetune_steps


@dsl.pipeline
def sft_then_dpo(model: str, dataset: str, name: str, epochs: int = 1):
    with dsl.ExitHandler(ft.use_store(ft.clean_up())):
        base = ft.download_model(model=model)
        answers = ft.prepare_dataset(
            dataset=dataset, model=base.outputs["model"], training_objective="sft"
        )
        imitated = ft.train(
            model=base.outputs["model"],
            data=answers.outputs["data"],
            epochs=epochs,
            export="adapter",
        )
        for task in (base, answers, imitated):
            ft.use_secrets(ft.use_store(task))
        # DPO continues the adapter, which is then also its reference. Only its result is gated.
        finetune_steps(
            model=model,
            dataset=dataset,
            name=name,
            epochs=epochs,
            training_objective="dpo",
            init_adapter=imitated.outputs["tuned_model"],
        )


if __name__ == "__main__":
    compiler.Compiler().compile(sft_then_dpo, "sft_then_dpo.yaml")
