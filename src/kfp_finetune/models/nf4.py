"""QLoRA's 4-bit NormalFloat (NF4) quantisation.

A row is cut into blocks of 64 values. Each value becomes a 4-bit code for one of 16 levels between
-1 and 1, which is multiplied by the block's largest absolute value. A packed row holds its codes,
two to a byte, and then one fp32 scale for each block.

Blocks never cross a row, and a row's bytes are viewed as floats. So FSDP shards and gathers a
packed weight like any other, and each rank packs only its own rows.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
_BLOCK_BYTES = BLOCK // 2 + 4
_PACKED_AT_ONCE = 1 << 22


def packed_width(width: int, dtype: torch.dtype) -> int:
    """Return how many values of ``dtype`` hold a packed row of ``width`` weights."""
    return -(-width // BLOCK) * _BLOCK_BYTES // dtype.itemsize


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Quantise ``[rows, width]`` to ``[rows, packed_width(width, dtype)]``."""
    levels = _levels().to(weight.device)
    borders = (levels[1:] + levels[:-1]) / 2
    packed = []
    for rows in weight.split(max(1, _PACKED_AT_ONCE // weight.shape[1])):
        blocks = F.pad(rows.float(), (0, -weight.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        scales = blocks.abs().amax(-1, keepdim=True)
        scaled = (blocks / scales.clamp_min(1e-30)).contiguous()
        codes = torch.bucketize(scaled, borders, out_int32=True).to(torch.uint8).flatten(1)
        pairs = codes[:, 0::2] << 4 | codes[:, 1::2]
        packed.append(torch.cat([pairs, scales.flatten(1).view(torch.uint8)], dim=1))
    return torch.cat(packed).view(dtype)


def unpack(packed: Tensor, width: int) -> Tensor:
    """Dequantise packed rows to fp32 ``[rows, width]``."""
    blocks = -(-width // BLOCK)
    pairs, scales = packed.view(torch.uint8).split([blocks * BLOCK // 2, blocks * 4], dim=1)
    values = _level_pairs(packed.device).index_select(0, pairs.flatten().int()).view(torch.float32)
    values = values.view(len(packed), blocks, BLOCK)
    return values.mul_(scales.view(torch.float32)[..., None]).flatten(1)[:, :width]


def rounded(weight: Tensor) -> Tensor:
    """Return a weight with each value rounded as quantisation rounds it."""
    return unpack(pack(weight, torch.float32), weight.shape[1])


@functools.cache
def _levels() -> Tensor:
    """Return the 16 levels, which are normal quantiles: 7 below zero, zero, and 8 above."""
    outermost = 1 - (1 / 32 + 1 / 30) / 2
    below, above = (
        torch.special.ndtri(torch.linspace(outermost, 0.5, count, device="cpu")) for count in (8, 9)
    )
    levels: Tensor = torch.cat([-below[:-1], above.flip(0)]) / above[0]
    return levels


@functools.cache
def _level_pairs(device: torch.device) -> Tensor:
    """Return a table from each byte to its two fp32 levels, viewed as one int64 for one look-up."""
    return torch.cartesian_prod(_levels(), _levels()).view(torch.int64).flatten().to(device)
