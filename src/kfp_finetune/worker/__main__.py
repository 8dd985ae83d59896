"""The entry point of every rank, under every launcher: ``python -m kfp_finetune.worker FOLDER``."""

import gc
import os
import sys
from pathlib import Path

from kfp_finetune.worker.launched import main

if __name__ == "__main__":
    # Full collections walk every object that torch imports, and would add a second to the start.
    gc.set_threshold(700, 10, 1000)
    status = main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(status)  # A tidy exit would wait for collectives that a lost peer never finishes.
