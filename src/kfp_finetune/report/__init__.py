"""A run's result, for programs and as one self-contained page."""

from kfp_finetune.report.page import write_report

__all__ = ["write_report"]
