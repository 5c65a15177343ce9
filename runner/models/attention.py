"""Who sees whom, on two paths: flex attention's fused kernel on CUDA, and masked SDPA, the portable reference."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

# None is plain causal attention, for which SDPA has its flash kernel.
AttentionMask = Tensor | BlockMask | None

_BLOCK = 128  # Flex attention skips keys in blocks of this many.
# By precision and head size. On an H100, the default of 128 spills 1,148 bytes of registers a thread, and this 92.
_KERNEL_OPTIONS = {(torch.bfloat16, 64): {"fwd_BLOCK_N": 64}}


class VisibleKeys(NamedTuple):
    """The first and the last key that each query sees, as int32 of (rows, length). It sees all between them.

    Segments, prefixes and sliding windows all come to this, so one kernel serves them and loads nothing for a key.
    """

    first: Tensor
    last: Tensor


def visible_keys(segments: Tensor, prefix: Tensor) -> VisibleKeys:
    """Padding is one more segment, so no query is left without a key."""
    length = segments.shape[1]
    places = torch.arange(length, dtype=torch.int32, device=segments.device)
    starts_segment = segments != segments.roll(1, 1)
    sees_next = prefix & (prefix & ~starts_segment).roll(-1, 1)
    first = torch.where(starts_segment, places, 0).cummax(1).values
    last = torch.where(sees_next, length - 1, places).flip(1).cummin(1).values.flip(1)
    return VisibleKeys(first, last)


def visible_in_text(inputs: Tensor, prefix_length: int) -> VisibleKeys | None:
    """Find the keys of one text whose first tokens attend both ways, or None where none does."""
    if prefix_length <= 0:
        return None
    positions = torch.arange(inputs.shape[1], device=inputs.device)[None]
    return visible_keys(torch.ones_like(inputs), positions < prefix_length)


def within_window(visible: VisibleKeys | None, window: int, inputs: Tensor, keys: int) -> VisibleKeys:
    """Keep the keys that are less than `window` places away. The `inputs` are the last of so many `keys`."""
    places = torch.arange(keys - inputs.shape[1], keys, dtype=torch.int32, device=inputs.device).repeat(len(inputs), 1)
    first, last = visible or (torch.zeros_like(places), places)
    return VisibleKeys(first.maximum(places - window + 1), last.minimum(places + window - 1))


def dense_mask(visible: VisibleKeys, keys: int) -> Tensor:
    """Make a mask of (rows, 1, query, key), true where the query sees the key."""
    places = torch.arange(keys, device=visible.first.device)
    return (visible.first[:, None, :, None] <= places) & (places <= visible.last[:, None, :, None])


def block_mask(visible: VisibleKeys, keys: int) -> BlockMask:
    """Make flex attention's mask: for each block of queries, the blocks of keys that it sees in part, and in full."""
    first, last = visible
    starts = torch.arange(0, keys, _BLOCK, device=first.device)
    ends = (starts + _BLOCK - 1).clamp(max=keys - 1)
    # `first` and `last` never fall along a row, so the queries at a block's two ends stand for all of it.
    first_of_start, first_of_end = first[:, starts, None], first[:, ends, None]
    last_of_start, last_of_end = last[:, starts, None], last[:, ends, None]
    seen = (first_of_start <= ends) & (starts <= last_of_end)
    full = (first_of_end <= starts) & (starts + _BLOCK - 1 <= last_of_start) & (ends - starts == _BLOCK - 1)[:, None]

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[row, query] <= key) & (key <= last[row, query])

    blocks = (*_listed(seen & ~full), *_listed(full))
    mask: BlockMask = BlockMask.from_kv_blocks(*blocks, _BLOCK, mask_mod=sees, seq_lengths=(keys, keys))
    return mask


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Count each block of queries' true blocks, and list those first. One list serves all heads."""
    flags = blocks[:, None].int()
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()


def attend(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
    """Attend over tensors of (rows, heads, length, head_dim). A single query is the newest token, and sees all."""
    group = query.shape[1] // key.shape[1]
    if isinstance(mask, BlockMask):
        fuse = query.is_cuda and not torch.compiler.is_compiling()  # Only a compiled call is one kernel.
        kernel: Any = _compiled(flex_attention) if fuse else flex_attention
        options = _KERNEL_OPTIONS.get((query.dtype, query.shape[3]))
        result: Tensor = kernel(query, key, value, block_mask=mask, enable_gqa=group > 1, kernel_options=options)
        return result
    if group > 1 and query.is_cuda and query.dtype == torch.float32:
        # SDPA's only float32 kernel for grouped queries stores every score: 51 GB more for `350m`.
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    causal = mask is None and query.shape[2] > 1
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, is_causal=causal, enable_gqa=group > 1)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)
