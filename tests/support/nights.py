"""A whole run through the library, in this process, in the pipeline's order."""

import contextlib

from kfp_finetune.data import prepare_dataset
from kfp_finetune.errors import RejectedError
from kfp_finetune.evaluation import evaluate
from kfp_finetune.evaluation.gate import gate
from kfp_finetune.gguf import export_gguf
from kfp_finetune.publishing.publish import publish
from kfp_finetune.records import Result
from kfp_finetune.report import write_report
from kfp_finetune.runs.deliver import deliver
from kfp_finetune.runs.start import resolve_init_adapter, start_run
from kfp_finetune.settings import Settings, TrainingSettings, VerdictSettings
from kfp_finetune.storage import open_store
from kfp_finetune.storage.names import name_in
from kfp_finetune.storage.output import output_folder
from kfp_finetune.storage.versions import VersionHistory
from kfp_finetune.training import train

QUICK = {"name": "colours", "learning_rate": 1e-2, "eval_fraction": 0.2, "generate_samples": 0}


def up_to_the_report(model, dataset, **given):
    settings = Settings(model=model, dataset=dataset, **QUICK | {"max_steps": 6} | given)
    return judge(settings)


def judge(settings):
    model, output = settings.model, start_run(settings)
    data = prepare_dataset(settings.dataset, model, settings, eval_dataset=settings.eval_dataset)
    trained = train(model, data.folder, resolve_init_adapter(settings), answering=settings)
    evaluation = evaluate(model, trained.tuned, data.folder, settings)
    gguf = ""
    if settings.gguf != "none":
        gguf = export_gguf(trained.tuned, settings, data=data.folder, evaluation=evaluation)
    inputs = (
        model,
        data.folder,
        trained.folder,
        evaluation,
        name_in(open_store(), settings),
        settings,
    )
    gated = gate(*inputs, output=str(output), is_release=settings.is_release, compute=settings)
    report = write_report(trained.folder, evaluation, settings, gate=gated, gguf=gguf)
    return settings, trained, report


def finish(settings, trained, report):
    final = publish(report, settings, compute=settings)
    with contextlib.suppress(RejectedError):
        deliver(trained.folder, final, str(output_folder(settings, open_store())))
    return Result.read(final)


def night(model, dataset, **given):
    return finish(*up_to_the_report(model, dataset, **given))


def train_and_report(model, data, min_improvement=0.0, **settings):
    """The folders of a training and of its report, without a gate."""
    chosen = TrainingSettings(**{"learning_rate": 1e-2, "max_steps": 8} | settings)
    trained = train(model, data.folder, chosen)
    evaluation = evaluate(model, trained.tuned, data.folder)
    verdict = VerdictSettings(min_improvement=min_improvement)
    return trained.folder, write_report(trained.folder, evaluation, verdict)


def numbers():
    """The numbers of all versions, and that of the current one."""
    history = VersionHistory(QUICK["name"])
    return [version.number for version in history.versions()], history.current().number
