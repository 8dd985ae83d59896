"""Our DPO and GRPO, and TRL's, on given steps, as ``trainers.py`` has supervised training."""

from pathlib import Path

import torch
import workloads
from trainers import ROWS, Clock, main, run_ours, run_trl, token_rows, trl_config

GROUP_SIZE, NEW_TOKENS = 8, 32


def prompt_of(row: dict) -> list[int]:
    return row["tokens"][: next(i for i, label in enumerate(row["labels"]) if label >= 0)]


def our_dpo(job: dict, rows: list[dict], clock: Clock) -> None:
    from kfp_finetune.objectives.preference import PreferenceLoss

    tokens, loss = token_rows(rows), PreferenceLoss(name="dpo", beta=0.1)
    pairs = list(zip(tokens[::2], tokens[1::2], strict=True))
    reference = torch.tensor(job["reference"]).view(-1, 2)

    def backward(replica, step: int) -> float:
        some = slice(step * ROWS, (step + 1) * ROWS)
        return loss.backward(replica, pairs[some], reference[some]).loss

    longest = max(len(row.ids) for row in tokens)
    run_ours(job, clock, backward, longest_row=longest, prefers_one_pass=True)


def trl_dpo(job: dict, rows: list[dict], clock: Clock) -> None:
    from trl import DPOConfig, DPOTrainer

    class Given(DPOTrainer):
        """Takes the token ids and the reference's scores from the rows."""

        def _prepare_dataset(self, dataset, *_):
            return dataset

        _precompute_ref_logps = _prepare_dataset

    answers = [[token for token in row["labels"] if token >= 0] for row in rows]
    pairs = [
        {
            "prompt_ids": prompt_of(rows[i]),
            "chosen_ids": answers[i],
            "rejected_ids": answers[i + 1],
            "ref_chosen_logps": job["reference"][i],
            "ref_rejected_logps": job["reference"][i + 1],
        }
        for i in range(0, len(rows), 2)
    ]
    config = DPOConfig(**trl_config(job), precompute_ref_log_probs=True, max_length=None)
    run_trl(Given, job, pairs, clock, args=config)


def our_grpo(job: dict, rows: list[dict], clock: Clock) -> None:
    from kfp_finetune.data import PreparedData
    from kfp_finetune.data.tokenizer import check_tokenizer
    from kfp_finetune.metrics.metric import Metric
    from kfp_finetune.metrics.transcriber import Transcriber
    from kfp_finetune.objectives.grpo import Grpo
    from kfp_finetune.planning.schedule import Schedule
    from kfp_finetune.settings import TrainingSettings
    from kfp_finetune.storage import FolderStore

    data, model = PreparedData(Path(job["data"])), Path(job["model"])
    grpo = Grpo(
        data,
        Schedule(**job["schedule"]),
        TrainingSettings(group_size=GROUP_SIZE),
        Metric(f"{workloads.__file__}:letters", FolderStore(root=Path(job["scratch"]))),
        Transcriber(model, data.report, check_tokenizer(model, data.report)),
        NEW_TOKENS,
    )
    longest = data.report.longest_row + NEW_TOKENS
    run_ours(job, clock, lambda replica, i: grpo.backward(replica, i + 1).loss, longest_row=longest)


def trl_grpo(job: dict, rows: list[dict], clock: Clock) -> None:
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    def letters(completions: list[str], **_: object) -> list[float]:
        return list(map(workloads.letters, completions))

    decode = AutoTokenizer.from_pretrained(job["model"]).decode
    prompts = [{"prompt": decode(prompt_of(row))} for row in rows]
    config = GRPOConfig(
        **trl_config(job, ROWS * GROUP_SIZE),
        num_generations=GROUP_SIZE,
        max_completion_length=NEW_TOKENS,
        shuffle_dataset=False,
    )
    run_trl(GRPOTrainer, job, prompts, clock, args=config, reward_funcs=letters)


if __name__ == "__main__":
    main({tool.__name__: tool for tool in (our_dpo, trl_dpo, our_grpo, trl_grpo)})
