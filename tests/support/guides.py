"""Following a guide's own commands, with a tiny model in place of the one on the Hub."""

import contextlib
import io
import json
import random
import re
import shlex
import subprocess
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from kfp_finetune.cli import main
from support import tiny
from support.processes import ROOT


class Guide:
    """A page of docs/guides, whose shell blocks are run in their order."""

    def __init__(self, name):
        self.text = (ROOT / "docs/guides" / name).read_text()
        self.remaining = [block.replace("\\\n", " ").splitlines() for block in self.blocks("sh")]

    def blocks(self, language):
        return re.findall(rf"^```{language}\n(.*?)^```", self.text, re.DOTALL | re.MULTILINE)

    def follow(self, command):
        """Run the next block, which must have this command. Return what its last line prints."""
        lines = self.remaining.pop(0)
        assert any(f"kfp-finetune {command} " in line for line in lines), lines
        for line in lines:
            status, printed = execute(line)
            assert status == 0, f"{line}\n{printed}"
        return printed


def execute(line):
    """Run a line, our command in this process, and return its exit status and standard output."""
    before, is_ours, arguments = line.partition("kfp-finetune ")
    piped = ""
    if before:
        piped = subprocess.check_output(["sh", "-c", before.removesuffix("| ")], text=True)
    if not is_ours:
        return 0, piped
    with (
        mock.patch("sys.stdin", io.StringIO(piped)),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        status = main(shlex.split(arguments))
    return status, printed.getvalue()


def pretrain(folder, rows, template, steps, endings=("", ";", ";", ";")):
    """Make a tiny model that, like a real one, knows the subject but does not answer as wanted.

    A random model could not meet a guide's floors. This one has seen all the rows, held-out ones
    too, but mostly goes on after an answer. So fine-tuning has something to teach it, and its
    scores say nothing about quality.
    """
    tokenizer = _tokenizer(rows, template)
    texts = [_render(tokenizer, row).split(tokenizer.eos_token) for row in rows]
    shape = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}
    tiny.make_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer), **shape)
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    chance, stop = random.Random(0), tokenizer.eos_token
    for _ in range(steps):
        chosen = [
            "".join(turn + chance.choice(endings) + stop for turn in turns)
            for *turns, _ in chance.sample(texts, 16)
        ]
        batch = tokenizer(chosen, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        model(batch.input_ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.chat_template = tiny.CHATML  # Like SmolLM2's, it cannot write tools.
    tokenizer.save_pretrained(folder)
    return folder


def _render(tokenizer, row):
    return tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), tokenize=False)


def _tokenizer(rows, template):
    """Give each word of the rows a token, and their tools a single one, to keep the rows short."""
    untrained = tiny.make_tokenizer(template)
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=tiny.SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words.train_from_iterator([_render(untrained, row) for row in rows], trainer)
    words.add_tokens(list({json.dumps(row["tools"]) for row in rows if "tools" in row}))
    return PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template, **untrained.special_tokens_map
    )
