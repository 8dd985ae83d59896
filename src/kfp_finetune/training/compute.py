"""Where a network runs, in what precision, and on how many tokens at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from kfp_finetune.errors import SettingsError, TrainingError
from kfp_finetune.settings.groups import ComputeSettings


@dataclass(frozen=True)
class Compute:
    """``ComputeSettings`` worked out for this machine."""

    device: torch.device
    dtype: torch.dtype
    budget: int
    """Tokens in a micro-batch."""

    @classmethod
    def choose(cls, settings: ComputeSettings, longest_row: int) -> "Compute":
        """Use a GPU if there is one."""
        gpu = torch.cuda.is_available()
        gpu_has_bf16 = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        if settings.dtype == "bf16" and gpu and not gpu_has_bf16:
            raise SettingsError("dtype is bf16, which this GPU lacks. Use auto or fp32.")
        bf16 = settings.dtype == "bf16" or (settings.dtype == "auto" and gpu_has_bf16)
        # Room beyond the longest row, so that rows still share a prefix that fills most of it.
        automatic = max(4096 if gpu else 1024, longest_row + 256)
        return cls(
            torch.device("cuda" if gpu else "cpu"),
            torch.bfloat16 if bf16 else torch.float32,
            settings.micro_batch_tokens or automatic,
        )

    def as_settings(self) -> dict[str, object]:
        """The settings that would choose the same again."""
        dtype = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return {"dtype": dtype, "micro_batch_tokens": self.budget}

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """Turn running out of device memory into advice."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise TrainingError(
                f"The {self.device.type} ran out of memory at {self.budget} tokens a micro-batch. "
                "Lower micro_batch_tokens or max_length, use method=lora, or use a larger device."
            ) from None
