"""The process behind a ``LocalRun``: ``python -m kfp_finetune.client.local RUN_ID FOLDER``.

The settings arrive as JSON on standard input, and the outcome is written to ``FOLDER``.
"""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path

from kfp_finetune.client.local.runner import run_pipeline
from kfp_finetune.core import logs
from kfp_finetune.records import Outcome
from kfp_finetune.settings import Settings


def main(run_id: str, folder: Path) -> int:
    """Run the pipeline, and return the exit status."""
    logs.configure(sys.stderr, logs.label)
    try:
        settings = Settings(**json.load(sys.stdin))
        return run_pipeline(settings, run_id=run_id, copy_outcome_to=folder)[1]
    except Exception as error:
        # An error from before the store was opened has left no outcome.
        if folder.is_dir() and not (folder / Outcome.file_name).exists():
            message, status = logs.describe(error)
            Outcome(
                run_id=run_id,
                started=datetime.now(UTC),
                status="failed",
                message=message,
                exit_status=status,
            ).write(folder)
        return logs.report_failure(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
