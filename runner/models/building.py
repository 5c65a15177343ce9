"""Build the model that a run or a config describes."""

import torch

from runner.models.built_in import BuiltInModel
from runner.models.custom import CustomModel
from runner.models.decoder import Decoder
from runner.models.model import CPU, Model, seeded
from schemas.run import Architecture


def build_model(
    architecture: Architecture | None,
    factory: str | None,
    vocab_size: int,
    seq_len: int,
    seed: int = 0,
    device: torch.device = CPU,
) -> Model:
    """Build the decoder, or with no `architecture` call the factory, which may draw its weights on `device`."""
    with seeded(seed, device):
        if architecture:
            return BuiltInModel(Decoder(architecture, vocab_size))
        return CustomModel(str(factory), vocab_size, seq_len)
