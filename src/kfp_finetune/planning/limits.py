"""Limits that the engine keeps to, and that the memory estimate therefore counts on."""

KEPT = 2
"""The newest checkpoints that stay, beside those that they name as their best."""
STAGED_BYTES = 1 << 28
"""The most that a rank on a CPU copies, whose cores and memory the writing would take."""
CHUNK_LOGITS = 1 << 24
"""Logits alive at once: 64 MB in fp32."""
GPU_CHUNKS = 8
"""A GPU takes so many of those at once."""
SPARE_TOKENS = 256
"""The room beside a prefix that all but fills the budget, so that rows can still share it."""
