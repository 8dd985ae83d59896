"""Exporting a model as a GGUF file, for llama.cpp and Ollama."""

from kfp_finetune.gguf.step import check_gguf, export_gguf, require_gguf_tools

__all__ = ["check_gguf", "export_gguf", "require_gguf_tools"]
