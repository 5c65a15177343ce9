"""A small decoder, and batches of each objective for it."""

import torch

from runner.models.decoder import Decoder
from runner.models.model import MicroBatch
from schemas.run import Architecture
from tokenmill import Loader

CASES = [
    ("story_data", {}),
    ("story_data", {"document_mask": True}),
    ("story_data", {"objective": "prefix"}),
    ("story_data", {"objective": "span"}),
    ("chat_data", {}),
    ("pair_data", {"objective": "prefix"}),
]


def small_model(**options):
    """Its weights are large enough for attention to matter."""
    torch.manual_seed(0)
    model = Decoder(
        Architecture(hidden=64, layers=2, heads=4, kv_heads=2, head_dim=16, feed_forward=96, **options), 700
    )
    for weight in model.parameters():
        weight.data *= 5 if weight.dim() > 1 else 1
    return model


def micro_batch(request, dataset, options, rows=2, seq_len=96):
    batch = Loader(request.getfixturevalue(dataset), seq_len, rows, **options)[0]
    return MicroBatch(batch.inputs, batch.targets, batch.positions, batch.segments, batch.prefix)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()
