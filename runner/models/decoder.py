"""A Llama-style decoder: RMSNorm, RoPE, SwiGLU and grouped-query attention, with the options of related families.

Masked attention has two paths: flex attention's fused kernel on CUDA, and masked SDPA, the portable reference.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from schemas.run import Architecture

# None is plain causal attention, for which SDPA has its flash kernel.
AttentionMask = Tensor | BlockMask | None
Rotation = tuple[Tensor, Tensor]
Past = list[Tensor]  # One layer's keys and values so far.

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


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


class _Norm(nn.RMSNorm):
    def forward(self, hidden: Tensor) -> Tensor:
        """Normalize in float32, whatever the stream's precision."""
        return super().forward(hidden.float()).type_as(hidden)


class Layer(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.attention_norm = _Norm(shape.hidden, shape.norm_eps)
        self.qkv = nn.Linear(shape.hidden, sum(self.heads) * shape.head_dim, bias=shape.qkv_bias)
        self.query_norm = _Norm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.key_norm = _Norm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.out = nn.Linear(shape.heads * shape.head_dim, shape.hidden, bias=shape.out_bias)
        self.feed_forward_norm = _Norm(shape.hidden, shape.norm_eps)
        self.gate = nn.Linear(shape.hidden, shape.feed_forward, bias=False)
        self.up = nn.Linear(shape.hidden, shape.feed_forward, bias=False)
        self.down = nn.Linear(shape.feed_forward, shape.hidden, bias=False)

    def forward(self, hidden: Tensor, rotation: Rotation, mask: AttentionMask, past: Past | None = None) -> Tensor:
        projected = self.qkv(self.attention_norm(hidden)).unflatten(-1, (sum(self.heads), -1))
        query, key, value = projected.split(self.heads, 2)
        if self.query_norm and self.key_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        query = _rotate(query, rotation).transpose(1, 2)
        key = _rotate(key, rotation).transpose(1, 2)
        value = value.transpose(1, 2)
        if past is not None:
            if past:
                key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
            past[:] = key, value
        hidden = hidden + self.out(attend(query, key, value, mask).transpose(1, 2).flatten(2))
        normed = self.feed_forward_norm(hidden)
        result: Tensor = hidden + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return result


class Decoder(nn.Module):
    frequencies: Tensor

    def __init__(self, shape: Architecture, vocab_size: int) -> None:
        super().__init__()
        self.shape, self.recompute = shape, False
        self.embedding = nn.Embedding(vocab_size, shape.hidden)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = _Norm(shape.hidden, shape.norm_eps)
        self.head = None if shape.tied else nn.Linear(shape.hidden, vocab_size, bias=False)
        self.register_buffer("frequencies", _frequencies(shape), persistent=False)
        for name, weight in self.named_parameters():
            if weight.dim() > 1:  # What writes to the residual stream starts smaller in a deeper model.
                writes = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * shape.layers) if writes else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight

    def features(
        self, inputs: Tensor, positions: Tensor, visible: VisibleKeys | None, pasts: list[Past] | None = None
    ) -> Tensor:
        """Compute what the head turns into logits. `pasts` carries each layer's keys and values between calls."""
        angles = positions[..., None, None] * self.frequencies
        rotation, hidden = (angles.cos(), angles.sin()), self.embedding(inputs)
        if torch.is_autocast_enabled(inputs.device.type):  # The residual stream is most of what norms and sums move.
            hidden = hidden.to(torch.get_autocast_dtype(inputs.device.type))
        mask, sliding_mask = self._masks(inputs, visible, pasts)
        for number, layer in enumerate(self.layers):
            seen = sliding_mask if number in self.shape.sliding_layers else mask
            if self.recompute and torch.is_grad_enabled():
                hidden = checkpoint(layer, hidden, rotation, seen, use_reentrant=False, preserve_rng_state=False)
            else:
                hidden = layer(hidden, rotation, seen, pasts[number] if pasts else None)
        normed: Tensor = self.norm(hidden)
        return normed

    def forward(self, inputs: Tensor, positions: Tensor, visible: VisibleKeys | None) -> Tensor:
        return F.linear(self.features(inputs, positions, visible), self.head_weight)

    def flops_a_token(self, seq_len: int) -> int:
        """Count forward and backward as in the PaLM paper, with attention over the whole row or window."""
        weights = sum(weight.numel() for weight in self.layers.parameters()) + self.head_weight.numel()
        shape, sliding = self.shape, len(self.shape.sliding_layers)
        keys = (shape.layers - sliding) * seq_len + sliding * min(shape.sliding_window or seq_len, seq_len)
        return 6 * weights + 12 * shape.heads * shape.head_dim * keys

    def _masks(
        self, inputs: Tensor, visible: VisibleKeys | None, pasts: list[Past] | None
    ) -> tuple[AttentionMask, AttentionMask]:
        """Make the masks of the plain layers and of the sliding ones. Sampling is too short to compile a kernel for."""
        make = block_mask if inputs.is_cuda and pasts is None else dense_mask
        keys = inputs.shape[1] + (pasts[0][0].shape[2] if pasts and pasts[0] else 0)
        mask, window = make(visible, keys) if visible else None, self.shape.sliding_window
        if window is None or keys <= window:
            return mask, mask
        return mask, make(within_window(visible, window, inputs, keys), keys)


def _frequencies(shape: Architecture) -> Tensor:
    frequencies: Tensor = 1.0 / shape.rope_theta ** (torch.arange(0, shape.head_dim, 2).float() / shape.head_dim)
    if scaling := shape.rope_scaling:
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies
