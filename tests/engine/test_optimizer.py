"""The optimiser's settings, against a plain loop in torch."""

import pytest
import torch
from support import reference
from support.training import curve, run
from transformers import get_scheduler

from kfp_finetune.errors import StoppedError
from kfp_finetune.planning.schedule import Schedule


@pytest.mark.integration
@pytest.mark.parametrize(
    ("settings", "optimizer", "options"),
    [
        ({}, torch.optim.AdamW, {}),
        (
            {"weight_decay": 5, "adam_beta1": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-3},
            torch.optim.AdamW,
            {"betas": (0.5, 0.9), "eps": 1e-3},
        ),
        (
            {"optimizer": "sgd", "momentum": 0.8, "max_grad_norm": 0},
            torch.optim.SGD,
            {"momentum": 0.8},
        ),
    ],
)
def test_the_loss_curve_equals_a_plain_loop_also_across_a_restart(
    model, data, interrupt, settings, optimizer, options
):
    given = {"method": "full", "max_steps": 9, "batch_size": 20, "learning_rate": 1e-3} | settings
    interrupt(4)
    with pytest.raises(StoppedError):
        run(model, data, **given)

    trained = run(model, data, **given)

    plain, losses = reference.load(model), {}
    groups = [
        {"params": [w], "weight_decay": settings.get("weight_decay", 0) * (w.ndim > 1)}
        for w in plain.parameters()
    ]
    optimizer = optimizer(groups, **options)
    schedule = Schedule(
        rows=len(data.train), batch_size=20, steps=9, eval_steps=9, peak_learning_rate=0, seed=0
    )
    for step, rate in curve(trained, "learning_rate").items():
        for group in optimizer.param_groups:
            group["lr"] = rate
        loss = reference.loss(plain, [data.train[i] for i in schedule.row_indices(step)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), settings.get("max_grad_norm", 1) or 1e9)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    assert len(losses) == 9
    assert curve(trained, "loss") == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("decay", ["cosine", "linear", "constant"])
def test_a_schedule_is_transformers_own_without_its_step_at_rate_zero(model, data, decay):
    trained = run(model, data, max_steps=8, lr_schedule=decay, warmup_steps=3)

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-2)
    rate = get_scheduler(decay.replace("constant", "constant_with_warmup"), optimizer, 3, 9)
    expected = {step: 1e-2 * rate.lr_lambdas[0](step) for step in range(1, 9)}
    assert curve(trained, "learning_rate") == pytest.approx(expected)


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["torchtune", "transformers"])
def test_bf16_keeps_updates_that_are_too_small_for_it(model, data, backend):
    settings = {"method": "full", "learning_rate": 2e-5, "max_steps": 30, "backend": backend}

    records = [run(model, data, dtype=dtype, **settings).record for dtype in ("fp32", "bf16")]

    exact, mixed = (record.base_loss - record.best_loss for record in records)
    assert mixed > 0.6 * exact > 0
