"""A model that is not a Llama: learned positions, LayerNorm, GELU and dropout, from torch's own layers.

runner train DATA --output RUN --model examples.own_model:build
"""

import torch
from torch import Tensor, nn


class Classic(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.tokens, self.places = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, inputs: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        """`mask` is None for plain causal rows, else (rows, 1, query, key), true where the query sees the key."""
        length = inputs.shape[1]
        if mask is None:
            hidden_from = torch.ones(length, length, dtype=torch.bool, device=inputs.device).triu(1)
        else:
            hidden_from = ~mask.expand(-1, self.heads, -1, -1).flatten(0, 1)
        hidden = self.tokens(inputs) + self.places(positions)
        for layer in self.layers:
            hidden = layer(hidden, hidden_from)
        logits: Tensor = self.head(hidden)
        return logits


def build(vocab_size: int, seq_len: int) -> nn.Module:
    return Classic(vocab_size, seq_len)
