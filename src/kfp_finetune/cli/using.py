"""The commands that run a model on this machine."""

import argparse
import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kfp_finetune.cli.flags import Parser, add_settings, given_settings
from kfp_finetune.core.logs import log
from kfp_finetune.errors import RejectedError
from kfp_finetune.records import Result
from kfp_finetune.settings import GgufSettings, LaunchSettings, StorageSettings
from kfp_finetune.settings.comparison import COMPARISON_SETTINGS
from kfp_finetune.settings.inference import CHAT_SETTINGS, PREDICT_SETTINGS, AnswerSettings

if TYPE_CHECKING:
    from kfp_finetune.storage import Store

_STORE_SETTINGS = {"s3_endpoint", "s3_region"}
_AS_TRAINED = "The columns and the prompt are by default those of the model's training."
_MODEL_HELP = "A model, an adapter, an output folder, or published:NAME[@vN]."
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""A terminal obeys these, or reorders the text round them. Tabs and newlines are harmless."""


def add_flags(predict: Parser, chat: Parser) -> None:
    """Add the flags of ``predict`` and ``chat``."""
    predict.usage = "%(prog)s --model URI --dataset URI --output FILE [SETTINGS]"
    chat.usage = "%(prog)s --model URI [SETTINGS]"
    for command, names in ((predict, PREDICT_SETTINGS), (chat, CHAT_SETTINGS)):
        command.epilog = _AS_TRAINED
        command.add_argument("--model", required=True, metavar="URI", help=_MODEL_HELP)
        length = AnswerSettings.model_fields["max_new_tokens"]
        command.add_argument(
            "--max-new-tokens",
            default=argparse.SUPPRESS,
            metavar="TOKENS",
            help=f"{length.description} Default: {length.default}.",
        )
        command.add_argument(
            "--store", default="", metavar="URI", help="Default: KFP_FINETUNE_STORE."
        )
        add_settings(command, names | _STORE_SETTINGS, "max_new_tokens")
    predict.add_argument(
        "--dataset", required=True, metavar="URI", help="The rows, which need no answers."
    )
    predict.add_argument("--output", required=True, metavar="FILE", help="A .jsonl or .csv file.")


def add_evaluate_flags(command: Parser) -> None:
    """Add the flags of ``evaluate``."""
    command.usage = "%(prog)s --model URI [--against URI] --dataset URI --output DIR [SETTINGS]"
    command.epilog = _AS_TRAINED
    command.add_argument("--model", required=True, metavar="URI", help=_MODEL_HELP)
    command.add_argument(
        "--against", default="", metavar="URI", help="A second model, to compare with."
    )
    command.add_argument(
        "--dataset", dest="rows", required=True, metavar="URI", help="The rows, with their answers."
    )
    command.add_argument(
        "--output", required=True, metavar="DIR", help="Gets the result, predictions and report."
    )
    command.add_argument("--store", default="", metavar="URI", help="Default: KFP_FINETUNE_STORE.")
    names = COMPARISON_SETTINGS - {"dataset", "share_rows"} | {"gpus_per_node", "procs_per_node"}
    add_settings(command, names | _STORE_SETTINGS)


def add_export_flags(command: Parser) -> None:
    """Add the flags of ``export``."""
    command.usage = "%(prog)s --model URI --gguf TYPE --output DIR"
    command.add_argument(
        "--model",
        required=True,
        metavar="URI",
        help="A merged model, an output folder, or published:NAME[@vN].",
    )
    command.add_argument("--output", required=True, metavar="DIR", help="Gets the folder gguf/.")
    command.add_argument("--store", default="", metavar="URI", help="Default: KFP_FINETUNE_STORE.")
    add_settings(command, {"gguf", "system_prompt", "template_args", *_STORE_SETTINGS})


def export(arguments: argparse.Namespace) -> None:
    """Write a model as a GGUF file with a Modelfile, for llama.cpp and Ollama."""
    given, store = _settings_and_store(arguments)
    from kfp_finetune.runs.export import export_model

    settings = GgufSettings(gguf=given.pop("gguf", "none"))
    written = export_model(arguments.model, settings, arguments.output, store, **given)
    print(f"{arguments.output.rstrip('/')}/gguf/{written.file}\n{written}")


def evaluate(arguments: argparse.Namespace) -> int:
    """Score a model on every row of a dataset, alone or against another model."""
    given, store = _settings_and_store(arguments)
    from kfp_finetune.cli.summary import summary
    from kfp_finetune.runs.comparison import evaluate_model

    report = evaluate_model(
        arguments.model,
        arguments.rows,
        arguments.output,
        against=arguments.against,
        launch=LaunchSettings.from_values(given),
        store=store,
        **{name: value for name, value in given.items() if name in COMPARISON_SETTINGS},
    )
    result = Result.read(report)
    print(summary(result, arguments.output, store.names(report)))
    return RejectedError.exit_status if result.status == "rejected" else 0


def predict(arguments: argparse.Namespace) -> None:
    """Answer every row of a dataset into a file. If it is interrupted, run it again to continue."""
    settings, store = _settings_and_store(arguments)
    from kfp_finetune import inference

    inference.predict(arguments.model, arguments.dataset, arguments.output, store=store, **settings)


def chat(arguments: argparse.Namespace) -> None:
    """Talk to a model. Each line is a message, and Ctrl-D or Ctrl-C ends the conversation."""
    settings, store = _settings_and_store(arguments)
    from kfp_finetune import inference

    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    replies = inference.chat(arguments.model, _messages(), store=store, **settings)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(replies):
        for reply in replies:
            if isinstance(reply, Exception):
                log.warning("No answer: %s.", _harmless(str(reply)))
                continue
            if reply.reasoning:
                print(f"Reasoning: {_harmless(reply.reasoning)}", file=sys.stderr, flush=True)
            print(_harmless(reply.answer), flush=True)
            if reply.cut_off:
                log.warning("The answer is cut off. --max-new-tokens allows a longer one.")
    if sys.stdin.isatty():
        print(file=sys.stderr)  # The shell's prompt gets a line of its own.


def _messages() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (It gives input() editing and a history.)
    with contextlib.suppress(EOFError):
        while True:
            if is_terminal and not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if is_terminal and sys.stdout.isatty() else "")
            if line.strip():
                yield line.removesuffix("\r")


def _harmless(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _settings_and_store(arguments: argparse.Namespace) -> "tuple[dict[str, Any], Store]":
    given = given_settings(arguments)
    if given.get("max_new_tokens", "auto") in ("auto", None):  # As a run's config may have it.
        given.pop("max_new_tokens", None)
    from kfp_finetune.storage import open_store

    store = open_store(StorageSettings.from_values(given), arguments.store)
    return {name: value for name, value in given.items() if name not in _STORE_SETTINGS}, store
