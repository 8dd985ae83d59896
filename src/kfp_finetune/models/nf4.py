"""QLoRA's NormalFloat4: blocks of 64 values, each a 4-bit code times the block's largest value.

Blocks never cross a row, and a row's bytes pose as floats. So FSDP shards and gathers a packed
weight like any other, and each rank packs only its own rows.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
_BLOCK_BYTES = BLOCK // 2 + 4
_PACKED_AT_ONCE = 1 << 22


def packed_width(width: int, dtype: torch.dtype) -> int:
    """How many values of ``dtype`` hold a packed row."""
    return -(-width // BLOCK) * _BLOCK_BYTES // dtype.itemsize


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """``[rows, width]`` to ``[rows, packed_width]``."""
    levels = _levels().to(weight.device)
    borders, packed = (levels[1:] + levels[:-1]) / 2, []
    for rows in weight.split(max(1, _PACKED_AT_ONCE // weight.shape[1])):
        blocks = F.pad(rows.float(), (0, -weight.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        scales = blocks.abs().amax(-1, keepdim=True)
        scaled = (blocks / scales.clamp_min(1e-30)).contiguous()
        codes = torch.bucketize(scaled, borders, out_int32=True).to(torch.uint8).flatten(1)
        pairs = codes[:, 0::2] << 4 | codes[:, 1::2]
        packed.append(torch.cat([pairs, scales.flatten(1).view(torch.uint8)], dim=1))
    return torch.cat(packed).view(dtype)


def unpack(packed: Tensor, width: int) -> Tensor:
    """The values that packed rows stand for, in fp32."""
    blocks = -(-width // BLOCK)
    pairs, scales = packed.view(torch.uint8).split([blocks * BLOCK // 2, blocks * 4], dim=1)
    values = _pairs(packed.device).index_select(0, pairs.flatten().int()).view(torch.float32)
    values = values.view(len(packed), blocks, BLOCK)
    return values.mul_(scales.view(torch.float32)[..., None]).flatten(1)[:, :width]


def rounded(weight: Tensor) -> Tensor:
    """A weight as it is after packing."""
    return unpack(pack(weight, torch.float32), weight.shape[1])


@functools.cache
def _levels() -> Tensor:
    """Quantiles of the normal distribution: 7 below zero, zero itself, and 8 above."""
    outermost = 1 - (1 / 32 + 1 / 30) / 2
    below, above = (
        torch.special.ndtri(torch.linspace(outermost, 0.5, count, device="cpu")) for count in (8, 9)
    )
    levels: Tensor = torch.cat([-below[:-1], above.flip(0)]) / above[0]
    return levels


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    """For each byte, its two levels as one 64-bit word."""
    return torch.cartesian_prod(_levels(), _levels()).view(torch.int64).flatten().to(device)
