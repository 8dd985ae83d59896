"""One tool's LoRA training on given steps: ``python trainers.py JOB.json``.

The peers run their own trainers, unmodified, and import nothing of kfp-finetune. All get the
same token ids, masks, first adapter and optimiser, so their curves can be compared.
"""

import itertools
import json
import re
import runpy
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from workloads import peak_bytes, reset_peak

RANK, ALPHA, RATE, ROWS = 16, 32, 2e-4, 8
_TORCHTUNE_NAMES = {"output_proj": "o_proj", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class Clock:
    """Lets a step run for each line on standard input, and prints what it measured."""

    def start(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        reset_peak()
        self._wait()

    def note(self, loss: float, grad_norm: float) -> None:
        peak = peak_bytes()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        step = {"seconds": time.perf_counter() - self._started, "peak": peak}
        print(
            "\nstep", json.dumps(step | {"loss": float(loss), "norm": float(grad_norm)}), flush=True
        )
        self._wait()

    def _wait(self) -> None:
        if not (line := sys.stdin.readline()):
            sys.exit()
        if "onednn" in line:
            # This allows bf16, which only AMX would use. Without AMX it just selects oneDNN.
            torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        self._started = time.perf_counter()


@torch.no_grad()
def seed_adapter(named_weights) -> None:
    """Give every tool the same initial A matrices."""
    for name, weight in named_weights:
        if found := re.search(r"layers\.(\d+)\..*\.(\w+)\.lora_[aA]\.", name):
            key = f"{found[1]} {_TORCHTUNE_NAMES.get(found[2], found[2])}"
            generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.02)


def token_rows(rows: list[dict]) -> list:
    import numpy as np

    from kfp_finetune.data import TokenRow

    return [TokenRow(np.array(r["tokens"], np.int32), np.array(r["labels"]) >= 0) for r in rows]


def run_ours(job: dict, clock: Clock, backward: Callable[..., float], **workload) -> None:
    """Train for as long as the clock allows. ``backward`` gets the replica and a step, from 0."""
    from kfp_finetune.engine.loaded_model import load_model
    from kfp_finetune.engine.optimizer import Optimizer
    from kfp_finetune.engine.ranks import join
    from kfp_finetune.models.network import LoraSpec
    from kfp_finetune.settings.training import ComputeSettings, OptimizerSettings

    settings = ComputeSettings(micro_batch_tokens=job["setting"].get("tokens"))
    with join(None, int(job["gpu"]), 5) as ranks:
        lora = LoraSpec(rank=RANK, alpha=ALPHA)
        replica = load_model(Path(job["model"]), settings, ranks, train=lora, **workload).replica
        seed_adapter(replica.weights.items())
        optimizer = Optimizer(replica.weights, OptimizerSettings())
        clock.start()
        for step in itertools.count():
            loss, norm = backward(replica, step), replica.clip_gradients(1.0)
            optimizer.step(RATE)
            clock.note(loss, norm)


def ours(job: dict, rows: list[dict], clock: Clock) -> None:
    tokens, size = token_rows(rows), job["setting"].get("rows", ROWS)
    steps = [*(tokens[start : start + size] for start in range(0, len(tokens), size)), ()]
    longest = max(len(row.ids) for row in tokens)
    run_ours(
        job, clock, lambda replica, i: replica.backward(*steps[i : i + 2]), longest_row=longest
    )


def trl_config(job: dict, rows_per_step: int = ROWS) -> dict:
    """Give the options that every trainer of TRL has."""
    setting = job["setting"]
    return {
        "output_dir": job["scratch"],
        "per_device_train_batch_size": setting["micro_batch"],
        "gradient_accumulation_steps": rows_per_step // setting["micro_batch"],
        "torch_compile": setting.get("compile", False),
        "train_sampling_strategy": "sequential",
        "gradient_checkpointing": False,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": not job["gpu"],
        "bf16": job["gpu"],
    }


def run_trl(trainer_class: type, job: dict, rows: list[dict], clock: Clock, **inputs) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

    class Timing(TrainerCallback):
        def on_train_begin(self, *_, **__):
            clock.start()

        def on_log(self, *_, logs, **__):
            if "grad_norm" in logs:
                clock.note(logs["loss"], logs["grad_norm"])

    dtype = torch.bfloat16 if job["gpu"] else torch.float32
    trainer = trainer_class(
        AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(job["model"]),
        peft_config=LoraConfig(
            r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[Timing()],
        **inputs,
    )
    seed_adapter(trainer.model.named_parameters())
    trainer.train()


def trl(job: dict, rows: list[dict], clock: Clock) -> None:
    from trl import SFTConfig, SFTTrainer

    packed = job["setting"].get("packed", False)
    config = SFTConfig(**trl_config(job), padding_free=packed, max_length=None)
    rows = [{"input_ids": row["tokens"], "labels": row["labels"]} for row in rows]
    run_trl(SFTTrainer, job, rows, clock, args=config)


def torchtune(job: dict, rows: list[dict], clock: Clock) -> None:
    import torchtune
    from omegaconf import OmegaConf

    setting, size = job["setting"], job["setting"]["micro_batch"]
    if packed := setting.get("packed", False):  # Packs with no padding, which hold the same rows.
        packs = [rows[start : start + size] for start in range(0, len(rows), size)]
        rows = [
            {
                **{
                    k: torch.tensor([x for row in pack for x in row[k]])
                    for k in ("tokens", "labels")
                },
                "input_pos": torch.cat([torch.arange(len(row["tokens"])) for row in pack]),
                "seq_lens": torch.tensor([len(row["tokens"]) for row in pack]),
            }
            for pack in packs
        ]

    class Given:
        """Stands in for the recipe's tokenizer, dataset and metric logger."""

        pad_id = 0

        def __init__(self, *_, **__):
            self.log_config = self.close = lambda *_: None

        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            return rows[index]

        def log_dict(self, logged, step):
            clock.note(logged["loss"], logged["grad_norm"])

    sys.modules["__main__"].Given, given = Given, {"_component_": "__main__.Given"}
    model = json.loads(Path(job["model"], "config.json").read_bytes())
    recipes = Path(torchtune.__file__).parents[1] / "recipes"
    config = OmegaConf.load(recipes / "configs/llama3_2/1B_lora_single_device.yaml")
    config.model = {
        "_component_": "torchtune.models.llama3_2.lora_llama3_2",
        "lora_attn_modules": ["q_proj", "k_proj", "v_proj", "output_proj"],
        "apply_lora_to_mlp": True,
        "lora_rank": RANK,
        "lora_alpha": ALPHA,
        "vocab_size": model["vocab_size"],
        "num_layers": model["num_hidden_layers"],
        "num_heads": model["num_attention_heads"],
        "num_kv_heads": model["num_key_value_heads"],
        "embed_dim": model["hidden_size"],
        "intermediate_dim": model["intermediate_size"],
        "max_seq_len": 8192,
        "rope_base": model.get("rope_theta") or model["rope_parameters"]["rope_theta"],
        "scale_factor": 1,
    }
    config.tokenizer, config.metric_logger, config.dataset = (
        given,
        given,
        given | {"packed": packed},
    )
    config.merge_with(
        {
            "output_dir": job["scratch"],
            "checkpointer": {"checkpoint_dir": job["model"]},
            "optimizer": {"lr": RATE, "weight_decay": 0},
            "batch_size": 1 if packed else size,
            "gradient_accumulation_steps": ROWS // size,
            "compile": setting.get("compile", False),
            "clip_grad_norm": 1.0,
            "shuffle": False,
            "log_peak_memory_stats": False,
            **({} if job["gpu"] else {"device": "cpu", "dtype": "fp32"}),
        }
    )
    config.lr_scheduler = {
        "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
        "num_warmup_steps": 0,
        "num_cycles": 0,
    }
    scope = runpy.run_path(str(recipes / "lora_finetune_single_device.py"))
    recipe = scope["LoRAFinetuneRecipeSingleDevice"](config)
    recipe.setup(config)
    recipe.save_checkpoint = lambda epoch: None
    seed_adapter(recipe._model.named_parameters())
    clock.start()
    recipe.train()


def main(tools: dict[str, Callable[..., None]]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        job, clock = json.loads(Path(sys.argv[1]).read_bytes()) | {"scratch": scratch}, Clock()
        tools[job["tool"]](job, job["rows"], clock)


if __name__ == "__main__":
    main({"ours": ours, "trl": trl, "torchtune": torchtune})
