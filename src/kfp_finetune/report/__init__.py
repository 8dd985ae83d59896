"""A run's result, as JSON for programs and as one self-contained page for people."""

from kfp_finetune.report.step import write_report

__all__ = ["write_report"]
