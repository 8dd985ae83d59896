"""The optimiser, with a state that can be saved and filled before its first step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kfp_finetune.settings.training import OptimizerSettings


class Optimizer:
    """Wraps torch's AdamW or SGD. Norms, biases and DoRA's magnitudes get no weight decay."""

    def __init__(self, weights: Mapping[str, Tensor], settings: OptimizerSettings) -> None:
        self._weights = weights
        self.max_grad_norm = settings.max_grad_norm or float("inf")
        matrices = [weight for weight in weights.values() if weight.ndim > 1]
        vectors = [weight for weight in weights.values() if weight.ndim <= 1]
        groups = [
            {"params": params, "weight_decay": decay}
            for params, decay in ((matrices, settings.weight_decay), (vectors, 0.0))
            if params
        ]
        self._torch: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            self._torch = torch.optim.SGD(groups, momentum=settings.momentum)
            self._moments = ["momentum_buffer"] if settings.moments else []
        else:
            betas = settings.adam_beta1, settings.adam_beta2
            self._torch = torch.optim.AdamW(
                groups, betas=betas, eps=settings.adam_epsilon, fused=True
            )
            self._moments = ["exp_avg", "exp_avg_sq"]

    def step(self, learning_rate: float) -> None:
        """Update the weights, and drop their gradients."""
        for weight in self._weights.values():
            # An expert that got no tokens has no gradient. It takes the step all the same, because
            # a checkpoint has one step count for all weights.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        for group in self._torch.param_groups:
            group["lr"] = learning_rate
        self._torch.step()
        self._torch.zero_grad()

    def allocate_state(self, step: int) -> None:
        """Create an empty state with this step count, for a checkpoint to be loaded into."""
        for weight in self._weights.values():
            moments = {name: torch.zeros_like(weight) for name in self._moments}
            count = torch.tensor(float(step), device=weight.device)
            self._torch.state[weight] = {"step": count, **moments}

    def tensors(self) -> dict[str, Tensor]:
        """Return the weights and the state, by their names in a checkpoint."""
        tensors = {}
        for name, weight in self._weights.items():
            tensors[f"weight/{name}"] = weight.detach()
            for moment in self._moments:
                tensors[f"{moment}/{name}"] = self._torch.state[weight][moment]
        return tensors
