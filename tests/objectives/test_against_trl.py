"""Each loss and its gradient, against TRL's or the plain formula on the same token ids."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from support import objectives, reference, tiny
from support.networks import assert_same_gradients, load_replica, pair
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from kfp_finetune.engine.batch import WeightedRow
from kfp_finetune.engine.loss import summarise_tokens
from kfp_finetune.objectives.distillation import taught
from kfp_finetune.objectives.preference import PreferenceLoss, example, log_probs

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
LONG_PROMPT = "Answer with a colour. " * 5
BUDGETS = (4096, 130)
"""One pass, and several that hold the system prompt."""


def padded(rows, prefix="", mask="completion_mask"):
    ids, learned = (
        pad_sequence([torch.tensor(getattr(row, name)).long() for row in rows], batch_first=True)
        for name in ("ids", "learned")
    )
    attended = torch.arange(ids.shape[1]) < torch.tensor([len(row.ids) for row in rows])[:, None]
    values = ids.masked_fill(learned == 0, -100) if mask == "labels" else learned
    found = {"input_ids": ids, "attention_mask": attended.long(), mask: values}
    return {prefix + name: value for name, value in found.items()}


def trl_loss(loss, policy, base, examples, folder):
    from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    first, second = ([each[side] for each in examples] for side in (0, 1))
    options = {"beta": loss.beta, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    options |= {"output_dir": folder, "report_to": "none", "per_device_train_batch_size": 2}
    rows = objectives.rows_for(loss.name, 4)
    inputs = {
        "model": policy,
        "train_dataset": Dataset.from_list(rows),
        "processing_class": AutoTokenizer.from_pretrained(base),
    }
    if loss.name in ("orpo", "simpo"):
        options["remove_unused_columns"] = False
        trainer = ORPOTrainer(args=ORPOConfig(**options), **inputs)
        if loss.name == "simpo":
            trainer = CPOTrainer(
                args=CPOConfig(loss_type="simpo", cpo_alpha=0, **options), **inputs
            )
        batch = padded(first, "chosen_", "labels") | padded(second, "rejected_", "labels")
        return trainer.get_batch_loss_metrics(policy, batch)[0]
    inputs["ref_model"] = reference.load(base)
    if loss.name == "kto":
        trainer = KTOTrainer(args=KTOConfig(**options), **inputs)
        labels = {"label": torch.tensor([row.is_good for row in first])}
        return trainer.compute_loss(policy, padded(first) | padded(second, "KL_") | labels)
    kinds = [{"dpo": "sigmoid"}.get(loss.name, loss.name), "sft"]
    config = DPOConfig(loss_type=kinds, loss_weights=[1.0, loss.sft_weight], **options)
    return DPOTrainer(args=config, **inputs).compute_loss(policy, padded([*first, *second]))


@pytest.mark.integration
@pytest.mark.parametrize(
    "loss",
    [
        PreferenceLoss(name="dpo", beta=0.1),
        PreferenceLoss(name="dpo", beta=0.3, sft_weight=0.5),
        PreferenceLoss(name="ipo", beta=0.1),
        PreferenceLoss(name="orpo", beta=0.1),
        PreferenceLoss(name="simpo", beta=2.0),
        PreferenceLoss(name="kto", beta=0.1),
    ],
    ids=lambda loss: f"{loss.name}-{loss.sft_weight}",
)
def test_the_loss_and_the_gradient_are_trls(model, tmp_path, loss):
    data = objectives.prepared(loss.name, model, tmp_path, system_prompt=LONG_PROMPT)
    examples = [example(data, data.train, index) for index in range(6)]
    start = tiny.make_model(tmp_path / "start", initializer_range=0.25)
    start_logps = log_probs(load_replica(start), examples)[:, :2]
    if loss.name == "kto":  # The drift must be positive, or it would be clamped away.
        assert (log_probs(load_replica(model), examples) - start_logps)[:, 1].mean() > 0.1
    for_reference = torch.from_numpy(start_logps * (loss.name not in ("orpo", "simpo")))
    replica, plain, theirs = pair(model, "full")
    expected = trl_loss(loss, plain, start, examples, tmp_path)
    expected.backward()

    for budget in BUDGETS:
        replica.network.zero_grad()
        replica.micro_batch_tokens = budget
        found = loss.backward(replica, examples, for_reference)

        assert found.loss == pytest.approx(expected.item(), rel=1e-5)
        assert_same_gradients(replica.weights, theirs, 1e-5)


def test_kto_weights_up_a_label_that_is_rare(model, tmp_path):
    data = objectives.prepared("kto", model, tmp_path)
    good, bad = (
        [next(example(data, data.train, i) for i, r in enumerate(data.train) if r.is_good == label)]
        for label in (True, False)
    )
    zeros = torch.zeros(1, 2)

    def losses(share):
        loss = PreferenceLoss(name="kto", beta=0.1, good_share=share)
        return [loss(zeros, zeros, each)[0].item() for each in (good, bad)]

    assert losses(0.6) == losses(0.4) == [0.5, 0.5]
    assert losses(0.9) == pytest.approx([0.5, 0.5 * 4.5])
    assert losses(0.1) == pytest.approx([0.5 * 4.5, 0.5])


def learned_logits(model, row):
    ids = torch.tensor(row.ids).long()
    return model(ids[None]).logits[0, :-1][torch.tensor(row.learned[1:])], ids[row.learned.tolist()]


@pytest.mark.parametrize("top_k", [tiny.VOCABULARY, tiny.VOCABULARY - 1, 5])
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_distillation_is_the_kl_over_the_top_tokens_and_the_tail(tmp_path, model_type, top_k):
    capped = {"final_logit_softcapping": 3.0, "head_dim": 8} if model_type == "gemma2" else {}
    student = tiny.make_model(tmp_path / "student", model_type=model_type, **capped)
    teacher = objectives.make_teacher(tmp_path / "teacher")
    rows = objectives.prepared("distill", student, tmp_path, system_prompt=LONG_PROMPT).train[:6]
    replica, plain, theirs = pair(student, "lora")
    total = 0
    for row in rows:
        ours, targets = learned_logits(plain, row)
        wanted = learned_logits(reference.load(teacher), row)[0].detach()[:, : tiny.VOCABULARY]
        p, q = wanted.double().softmax(-1), ours.double().softmax(-1)
        if top_k == 5:  # With a tail of one token or none, this is the whole distribution.
            ids = p.topk(top_k).indices
            p, q = (torch.cat([x := y.gather(1, ids), 1 - x.sum(1, True)], 1) for y in (p, q))
        total += F.kl_div(q.log(), p, reduction="sum")
        total += 0.3 * F.cross_entropy(ours, targets, reduction="sum")
    expected = total / sum(row.learned.sum() for row in rows)
    expected.backward()
    summaries = load_replica(teacher).token_scores(
        rows, lambda hidden, head: summarise_tokens(hidden, head, top_k, tiny.VOCABULARY)
    )
    rows = [taught(row, s[row.learned], 0.3) for row, s in zip(rows, summaries, strict=True)]

    for budget in BUDGETS:
        replica.network.zero_grad()
        replica.micro_batch_tokens = budget

        assert replica.backward(rows) == pytest.approx(expected.item(), rel=1e-5)
        assert_same_gradients(replica.weights, theirs)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2"])
def test_weighted_answers_at_a_temperature_have_the_policy_gradient(tmp_path, model_type):
    capped = {"final_logit_softcapping": 3.0, "head_dim": 8} if model_type == "gemma2" else {}
    model = tiny.make_model(tmp_path / "model", model_type=model_type, **capped)
    prompt = np.arange(10, 90, dtype=np.int32)
    answers = {(5, 6, 7): 1.5, (5, 6, 8, 9): -1.0, (5,): -0.25, (4, 6): -0.25}
    rows = [
        WeightedRow(ids, np.arange(len(ids)) >= len(prompt), weight=advantage)
        for answer, advantage in answers.items()
        for ids in [np.append(prompt, np.int32(answer))]
    ]
    replica, plain, theirs = pair(model, "lora")
    for row in rows:
        logits, targets = learned_logits(plain, row)
        (row.weight * F.cross_entropy(logits / 0.7, targets, reduction="sum") / 20).backward()

    replica.backward(rows, divisor=20, temperature=0.7)

    assert_same_gradients(replica.weights, theirs)
