"""The fine-tuning methods."""

from enum import StrEnum


class Method(StrEnum):
    """A value of the ``method`` setting."""

    FULL = "full"
    LORA = "lora"
    QLORA = "qlora"
    DORA = "dora"
    QDORA = "qdora"

    @property
    def is_quantized(self) -> bool:
        """Whether the frozen linear layers are held in NF4."""
        return self in (Method.QLORA, Method.QDORA)

    @property
    def is_dora(self) -> bool:
        """Whether the adapter also learns a magnitude for each output of a layer."""
        return self in (Method.DORA, Method.QDORA)
