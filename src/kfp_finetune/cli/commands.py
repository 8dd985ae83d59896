"""The argument parser and most commands. Each imports lazily, so that ``--help`` is quick."""

import argparse
import io
import itertools
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from kfp_finetune.cli import remote, stored, using
from kfp_finetune.cli.flags import Parser, add_settings, given_settings
from kfp_finetune.core import logs
from kfp_finetune.core.json_lines import json_line
from kfp_finetune.core.processes import hide_torch
from kfp_finetune.core.version import __version__
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings import (
    DatasetSettings,
    DataSettings,
    LaunchSettings,
    SearchSettings,
    Settings,
    StepSettings,
    StorageSettings,
)
from kfp_finetune.settings.site import COMPILED_IN

_DATA_SETTINGS = {
    *DatasetSettings.model_fields,
    *DataSettings.model_fields,
    *StorageSettings.model_fields,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 if done, 2 for bad input, 3 for a rejected model, otherwise 1."""
    logs.configure(sys.stderr, logs.label)
    try:
        parsed = build_parser().parse_args(arguments)
        if arguments is None and parsed.command is _prepare:  # A caller's process may need torch.
            hide_torch()
        return int(parsed.command(parsed) or 0)
    except KeyboardInterrupt:
        logs.log.error("Interrupted.")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 0 if parsed.command is _show else 128 + signal.SIGPIPE
    except Exception as error:
        return logs.report_failure(error)


def build_parser() -> Parser:
    """Build the parser of the whole command line."""
    parser = Parser(prog="kfp-finetune", description="Fine-tune language models with Kubeflow.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(to: "argparse._SubParsersAction[Parser]", name: str, function: object) -> Parser:
        command = to.add_parser(name, help=function.__doc__, description=function.__doc__)
        command.set_defaults(command=function)
        return command

    run = add(commands, "run", _run)
    tune = add(commands, "tune", _tune)
    run.usage = "%(prog)s --model URI --dataset URI --output DIR [SETTINGS]"
    tune.usage = (
        "%(prog)s --model URI --dataset URI --output DIR --search NAME=VALUES... [SETTINGS]"
    )
    for command, left_out in ((run, SearchSettings.model_fields), (tune, ())):
        command.add_argument(
            "--verbose", action="store_true", help="Show KFP's and the libraries' logs."
        )
        add_settings(command, Settings.model_fields, *left_out)

    plan = add(commands, "plan", _plan)
    plan.usage = "%(prog)s --model URI --dataset URI [SETTINGS]"
    add_settings(plan, Settings.model_fields)

    using.add_evaluate_flags(add(commands, "evaluate", using.evaluate))
    using.add_flags(add(commands, "predict", using.predict), add(commands, "chat", using.chat))
    using.add_export_flags(add(commands, "export", using.export))

    data = commands.add_parser("data", help="Look at a dataset, or tokenise it.")
    data_commands = data.add_subparsers(required=True, metavar="COMMAND")
    show = add(data_commands, "show", _show)
    show.add_argument("dataset", metavar="URI", nargs="?", default=argparse.SUPPRESS)
    show.add_argument("--limit", type=int, metavar="N", help="Stop after this many rows.")
    add_settings(
        show,
        _DATA_SETTINGS
        - {"eval_dataset", "eval_subset", "eval_split", "eval_fraction", "max_length"}
        - {"mix", "template_args", "special_tokens"},
        "dataset",
    )
    prepare = add(data_commands, "prepare", _prepare)
    prepare.add_argument("dataset", metavar="URI", nargs="?", default=argparse.SUPPRESS)
    prepare.add_argument("--output", required=True, metavar="DIR")
    add_settings(prepare, _DATA_SETTINGS | {"model", "output"}, "dataset", "output")

    doctor = add(commands, "doctor", _doctor)
    doctor.add_argument("--namespace", default="", help="Where runs go. Default: kubectl's.")
    doctor.add_argument(
        "--account",
        default="pipeline-runner",
        help="The ServiceAccount of KFP's steps: pipeline-runner, or default-editor on the full "
        "Kubeflow platform. Empty: yourself.",
    )
    doctor.add_argument(
        "--gpu",
        action="store_true",
        help="Also run a short job that checks the GPUs' gradients, speed and memory.",
    )
    add_settings(doctor, {*LaunchSettings.model_fields, "pvc_name", "model_cache"})

    compile_ = add(commands, "compile", _compile)
    compile_.add_argument(
        "--image", dest="pipeline_image", metavar="IMAGE", help="The image that the steps run in."
    )
    compile_.add_argument(
        "--fields",
        default="",
        metavar="NAME,...|all",
        help="Settings that get their own field in the run form, beside the usual ones.",
    )
    compile_.add_argument(
        "--pipeline",
        default="finetune",
        choices=(
            "finetune",
            "tune_and_finetune",
            "serve_published",
            "finetune_steps",
            "evaluate",
            "preferences",
            "distill",
            "grpo",
        ),
    )
    # Its flags are the settings of an installation. A config file may set the default of any.
    add_settings(compile_, Settings.model_fields, *Settings.model_fields.keys() - {*COMPILED_IN})

    submit = add(commands, "submit", remote.submit)
    schedule = add(commands, "schedule", remote.schedule)
    submit.add_argument("--follow", action="store_true", help="Wait for the result.")
    schedule.add_argument("--cron", required=True, help="As in Unix, in UTC: '0 2 * * *'.")
    for command in (submit, schedule):
        command.usage = "%(prog)s --host URL --model URI --dataset URI [OPTIONS] [SETTINGS]"
        remote.add_server_flags(command)
        add_settings(command, Settings.model_fields)

    runs = add(commands, "runs", stored.runs)
    runs.add_argument("name", metavar="NAME", nargs="?")
    runs.add_argument("--json", action="store_true", help="Print each whole record on a line.")
    versions = add(commands, "versions", stored.versions)
    versions.add_argument("name", metavar="NAME", nargs="?")
    versions.add_argument("--json", action="store_true", help="Print each record on a line.")
    rollback = add(commands, "rollback", stored.rollback)
    rollback.add_argument("name", metavar="NAME")
    rollback.add_argument(
        "version", type=stored.version_number, nargs="?", help="Default: the one before."
    )
    prune = add(commands, "prune", stored.prune)
    prune.add_argument(
        "--days", type=float, default=30, help="Delete what is unused for so long. Default: 30."
    )
    prune.add_argument("--dry-run", action="store_true", help="Only list what would be deleted.")
    download = add(commands, "download", stored.download)
    download.add_argument("uri", metavar="MODEL")
    for command in (runs, versions, rollback, prune, download):
        add_settings(command, {"s3_endpoint", "s3_region"})
        command.add_argument(
            "--store", default="", metavar="URI", help="Default: KFP_FINETUNE_STORE."
        )

    for command in (doctor, compile_, submit, schedule):
        command.add_argument(
            "--store", default="", metavar="URI", help="An s3://bucket/prefix in place of a volume."
        )
    for command in (run, tune, plan, submit, schedule):
        command.shorten_help()
    compile_.add_argument("--output", dest="file", type=Path, metavar="FILE")
    return parser


def _run(arguments: argparse.Namespace) -> int:
    """Run the finetune pipeline on this machine."""
    settings = Settings(**given_settings(arguments))
    from kfp_finetune.client.local.runner import run_pipeline

    outcome, exit_status = run_pipeline(settings, verbose=arguments.verbose)
    if outcome.result and outcome.status != "failed":
        from kfp_finetune.cli.summary import summary
        from kfp_finetune.storage import open_store
        from kfp_finetune.storage.output import named_output, open_output

        store = open_store(settings)
        names = open_output(named_output(outcome.output, store), store).top_names()
        print(summary(outcome.result, outcome.output, names))
    return exit_status


def _tune(arguments: argparse.Namespace) -> int:
    """Search for the best settings on this machine, and export their model."""
    if not given_settings(arguments).get("search"):
        raise SettingsError("Name what to vary, as in --search 'learning_rate=log(1e-5,1e-3)'.")
    return _run(arguments)


def _plan(arguments: argparse.Namespace) -> None:
    """Estimate a run's memory and store space, without its weights or a GPU."""
    settings = Settings(**given_settings(arguments))
    from kfp_finetune.runs.start import plan_run

    print(plan_run(settings))


def _show(arguments: argparse.Namespace) -> None:
    """Print a dataset's rows as they are understood, as JSON Lines."""
    if arguments.limit is not None and arguments.limit < 0:
        raise SettingsError(f"--limit is {arguments.limit}, but it must be 0 or more.")
    given = given_settings(arguments)
    source = DatasetSettings.from_values(given)
    settings = DataSettings.from_values(given)
    storage = StorageSettings.from_values(given)
    from kfp_finetune.data.show import rows_to_show
    from kfp_finetune.storage import open_store

    rows = rows_to_show(source, settings, open_store(storage))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON Lines is UTF-8 in every locale.
    for row in itertools.islice(rows, arguments.limit):
        print(json_line(row))


def _prepare(arguments: argparse.Namespace) -> None:
    """Tokenise a dataset into Arrow shards, with report.json."""
    settings = Settings(**given_settings(arguments))
    from kfp_finetune.data import prepare_dataset
    from kfp_finetune.storage import download_dataset, open_store
    from kfp_finetune.storage.output import claim, output_folder, replace_contents

    store = open_store(settings)
    folder = output_folder(settings, store)
    claim(folder, "data", store=store)
    dataset, held_out = download_dataset(settings, store)
    data = prepare_dataset(
        dataset.path,
        settings.model,
        settings,
        eval_dataset=held_out.path if held_out else "",
        store=store,
    )
    made = {path.name: path for path in data.folder.glob("[!.]*")}
    replace_contents(folder, {"mix": None, **made}, store)


def _doctor(arguments: argparse.Namespace) -> None:
    """Check that a cluster can run a job with these settings."""
    given = given_settings(arguments)
    settings = LaunchSettings.from_values(given)
    storage = StorageSettings.from_values(given)
    from kfp_finetune.cli.doctor import examine, examine_gpus

    where = arguments.namespace, arguments.account, arguments.store
    if not (arguments.gpu and settings.job_kind == "local"):
        print(examine(settings, storage, *where, StepSettings.from_values(given).model_cache))
    if arguments.gpu:
        print(examine_gpus(settings, arguments.namespace, arguments.account))


def _compile(arguments: argparse.Namespace) -> None:
    """Write a pipeline as YAML, to upload in the KFP UI."""
    path = arguments.file or Path(f"{arguments.pipeline}.yaml")
    if path.suffix not in (".yaml", ".yml") or path.is_dir() or not path.parent.is_dir():
        raise SettingsError(f"--output is {path}; name a .yaml file in a folder that exists.")
    if path.exists() and not b"# PIPELINE DEFINITION".startswith(path.read_bytes()[:21]):
        raise SettingsError(f"{path} exists and is not a pipeline; choose another --output.")
    from kfp_finetune.pipelines import FOR_A_SITE, Site, compile_pipeline

    fields = arguments.fields.replace(",", " ").split()
    site = Site(arguments.store, given_settings(arguments), fields)
    compile_pipeline(FOR_A_SITE[arguments.pipeline](site), path, arguments.pipeline_image)
    print(path)
