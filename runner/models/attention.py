"""Who sees whom, on two paths: flex attention's fused kernel on CUDA, and masked SDPA, the portable reference."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

# None is plain causal attention, for which SDPA has its flash kernel.
AttentionMask = Tensor | BlockMask | None


def _rule(segments: Tensor, prefix: Tensor) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
    """Make the test of who sees whom. Padding is one more segment, so no query is left without a key."""

    def sees(row: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        both_prefix = prefix[row, query] & prefix[row, key]
        return (segments[row, query] == segments[row, key]) & ((key <= query) | both_prefix)

    return sees


def dense_mask(segments: Tensor, prefix: Tensor) -> Tensor:
    """Make a mask of (rows, 1, query, key), true where the query sees the key."""
    rows, places = (torch.arange(size, device=segments.device) for size in segments.shape)
    return _rule(segments, prefix)(rows[:, None, None], None, places[:, None], places)[:, None]


def prefix_mask(inputs: Tensor, prefix_length: int) -> Tensor | None:
    """Make the mask of one text whose first tokens attend both ways, or None where none does."""
    if prefix_length <= 0:
        return None
    positions = torch.arange(inputs.shape[1], device=inputs.device)[None]
    return dense_mask(torch.ones_like(inputs), positions < prefix_length)


def block_mask(segments: Tensor, prefix: Tensor) -> BlockMask:
    return _block_mask(_rule(segments, prefix), segments)


def within_window(mask: AttentionMask, window: int | None, inputs: Tensor, remembered: int) -> AttentionMask:
    """Narrow a mask to the keys that are less than `window` places away. The `inputs` follow `remembered` keys."""
    keys = remembered + inputs.shape[1]
    if window is None or keys <= window:
        return mask
    if isinstance(mask, BlockMask):
        sees = mask.mask_mod

        def sees_nearby(row: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
            return sees(row, head, query, key) & ((query - key).abs() < window)

        return _block_mask(sees_nearby, inputs)
    places = torch.arange(keys, device=inputs.device)
    distances = places[remembered:, None] - places
    return (distances >= 0 if mask is None else mask) & (distances.abs() < window)


def _block_mask(sees: Callable[[Any, Any, Tensor, Tensor], Tensor], inputs: Tensor) -> BlockMask:
    rows, length = inputs.shape
    create = _compiled(create_block_mask) if inputs.is_cuda else create_block_mask
    mask: BlockMask = create(sees, rows, None, length, length, device=inputs.device)
    return mask


def attend(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
    """Attend over tensors of (rows, heads, length, head_dim). A single query is the newest token, and sees all."""
    grouped = query.shape[1] != key.shape[1]
    if isinstance(mask, BlockMask):
        fuse = query.is_cuda and not torch.compiler.is_compiling()  # Only a compiled call is one kernel.
        kernel: Any = _compiled(flex_attention) if fuse else flex_attention
        result: Tensor = kernel(query, key, value, block_mask=mask, enable_gqa=grouped)
        return result
    causal = mask is None and query.shape[2] > 1
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, is_causal=causal, enable_gqa=grouped)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)
