"""The short help of the commands that take every setting."""

import argparse
import textwrap
from collections.abc import Iterable

from kfp_finetune.settings import Settings

_USUAL = {
    "What to train": {
        "--model URI": "hf://org/name, s3://bucket/prefix or a folder",
        "--dataset URI": "CSV, JSON, Parquet, xlsx or text, at such a place",
        "--output DIR": "Gets the model and the report",
        "--prompt-column NAME": "The column with the question, if its name is unusual",
        "--response-column NAME": "The column with the answer",
        "--system-prompt TEXT": "A system message for every row",
    },
    "How to train": {
        "--method NAME": "lora (default), qlora, dora, qdora or full",
        "--training-objective NAME": "sft, dpo, kto, distill, grpo and others",
        "--learning-rate RATE": "Default for lora: 2e-4",
        "--epochs N": "Default: 3",
        "--max-steps N": "In place of --epochs",
        "--batch-size N": "Rows in a step, on all GPUs together. Default: 8",
        "--gpus-per-node N": "With --num-nodes, the size of the job",
    },
    "Searching": {
        "--search NAME=VALUES": "Such as 'learning_rate=log(1e-5,1e-3)'",
        "--objective METRIC": "What decides. Default: loss",
        "--max-trials N": "Default: 10",
    },
    "Judging and shipping": {
        "--eval-fraction SHARE": "The rows to hold out. Default: 0.05",
        "--require FLOORS": "Such as 'macro_f1>=0.9'. A miss rejects the model",
        "--name NAME": "Publish under it, if better than its current version",
        "--gguf TYPE": "Also export for Ollama and llama.cpp, as q8_0",
        "--publish-to URI": "Copy each version to s3://, hf:// or oci://",
    },
}
_INDENT, _WIDTH = " " * 28, 80


def brief_help(parser: argparse.ArgumentParser, actions: Iterable[argparse.Action]) -> str:
    """List the usual settings among a command's flags, and all its flags that are no settings."""
    flags = {each.option_strings[-1]: each for each in actions if each.option_strings}
    own = {
        flag if each.nargs == 0 else f"{flag} {each.metavar or each.dest.upper()}": str(each.help)
        for flag, each in flags.items()
        if each.dest not in Settings.model_fields and each.dest != "help"
    }
    lines = [parser.format_usage(), str(parser.description)]
    for title, section in (*_USUAL.items(), ("Other flags", own)):
        shown = {flag: text for flag, text in section.items() if flag.split()[0] in flags}
        lines += ["", f"{title}:"] if shown else []
        for flag, text in shown.items():
            start = f"  {flag} ".ljust(len(_INDENT))
            lines += textwrap.wrap(text, _WIDTH, initial_indent=start, subsequent_indent=_INDENT)
    return "\n".join(lines) + "\n"
