"""The optimiser, with a state that can be saved and filled before its first step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kfp_finetune.settings.training import OptimizerSettings


class Optimizer:
    """torch's fused AdamW or SGD. Norms, biases and DoRA's magnitudes do not decay."""

    def __init__(self, weights: Mapping[str, Tensor], settings: OptimizerSettings) -> None:
        self._weights, self.max_grad_norm = weights, settings.max_grad_norm or float("inf")
        groups = [
            {"params": chosen, "weight_decay": settings.weight_decay * decays}
            for decays in (True, False)
            if (chosen := [w for w in weights.values() if (w.ndim > 1) == decays])
        ]
        self._torch: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            self._torch = torch.optim.SGD(groups, momentum=settings.momentum)
            self._moments = ["momentum_buffer"] * settings.moments
        else:
            betas = settings.adam_beta1, settings.adam_beta2
            self._torch = torch.optim.AdamW(
                groups, betas=betas, eps=settings.adam_epsilon, fused=True
            )
            self._moments = ["exp_avg", "exp_avg_sq"]

    def step(self, learning_rate: float) -> None:
        """Update the weights, and drop their gradients."""
        for weight in self._weights.values():
            if weight.grad is None:  # An idle expert: every weight takes the same number of steps.
                weight.grad = torch.zeros_like(weight)
        for group in self._torch.param_groups:
            group["lr"] = learning_rate
        self._torch.step()
        self._torch.zero_grad()

    def allocate(self, step: int) -> None:
        """Make a state, as after so many steps, for a checkpoint to fill."""
        for weight in self._weights.values():
            moments = {name: torch.zeros_like(weight) for name in self._moments}
            count = torch.tensor(float(step), device=weight.device)
            self._torch.state[weight] = {"step": count, **moments}

    def tensors(self) -> dict[str, Tensor]:
        """The weights and the state, by their names in a checkpoint."""
        tensors = {}
        for name, weight in self._weights.items():
            tensors[f"weight/{name}"] = weight.detach()
            for moment in self._moments:
                tensors[f"{moment}/{name}"] = self._torch.state[weight][moment]
        return tensors
