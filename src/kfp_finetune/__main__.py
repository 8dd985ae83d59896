"""``python -m kfp_finetune`` is the ``kfp-finetune`` command."""

import sys

from kfp_finetune.cli import main

if __name__ == "__main__":
    sys.exit(main())
