"""``kfp-finetune submit`` and ``schedule``."""

import argparse
import logging
from typing import TYPE_CHECKING

from kfp_finetune.cli.flags import given_settings
from kfp_finetune.core.credentials import KFP_TOKEN
from kfp_finetune.core.logs import log
from kfp_finetune.errors import RejectedError
from kfp_finetune.settings import Settings

if TYPE_CHECKING:
    from kfp_finetune.client import Client


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say where a run goes."""
    parser.add_argument(
        "--host", metavar="URL", help=f"KFP's address. A token goes in {KFP_TOKEN}."
    )
    parser.add_argument("--namespace", help="Your profile, on multi-user Kubeflow.")
    parser.add_argument("--experiment", default="kfp-finetune", help="The KFP experiment.")
    parser.add_argument(
        "--pipeline-image", metavar="IMAGE", help="The image that the steps run in."
    )


def submit(arguments: argparse.Namespace) -> int:
    """Upload the pipeline to a KFP server, and start a run."""
    settings = Settings(**given_settings(arguments))
    from kfp_finetune.cli.summary import summary

    run = _client(arguments).submit(settings)
    print(run.id, flush=True)
    if not arguments.follow:
        return 0
    log.info("Following the run. Ctrl-C stops following it, but does not cancel it.")
    result = run.wait().result
    print(summary(result, run.outcome.output, ()))
    return RejectedError.exit_status if result.status == "rejected" else 0


def schedule(arguments: argparse.Namespace) -> None:
    """Create or replace a recurring run on a KFP server."""
    given = Settings(**given_settings(arguments)).model_dump()
    from kfp_finetune.client.cron import kfp_cron

    kfp_cron(arguments.cron)  # Report a wrong cron line before connecting.
    print(_client(arguments).schedule(cron=arguments.cron, **given))


def _client(arguments: argparse.Namespace) -> "Client":
    from kfp_finetune.client import Client

    logging.getLogger("urllib3").setLevel(logging.ERROR)
    return Client(
        arguments.host,
        arguments.namespace,
        pipeline_image=arguments.pipeline_image,
        store=arguments.store,
        experiment=arguments.experiment,
    )
