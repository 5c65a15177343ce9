"""`Loader` under the `Trainer` of transformers. Each epoch has a new order, and the same command resumes within one.

torchrun --nproc-per-node 2 examples/with_transformers.py DATA OUTPUT
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from tokenmill import Loader


class StreamTrainer(transformers.Trainer):
    """Takes this rank's batches as they are. `Trainer` would otherwise batch them and deal them out again."""

    def get_train_dataloader(self) -> Any:
        return self.train_dataset.data_loader(num_workers=self.args.dataloader_num_workers)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.set_epoch(int(self.state.epoch), num_batches)
        return dataloader


def make_trainer(url: str, output: str) -> StreamTrainer:
    arguments = transformers.TrainingArguments(
        output,
        num_train_epochs=3,
        learning_rate=3e-3,
        save_steps=5,
        save_total_limit=1,
        dataloader_num_workers=2,
        use_cpu=not torch.cuda.is_available(),
        use_cache=False,  # With a cache, the model ignores the documents' edges in `position_ids`.
    )
    rank, world_size = arguments.process_index, arguments.world_size
    loader = Loader(url, seq_len=64, batch_size=16, rank=rank, world_size=world_size, document_mask=True)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=loader.vocab_size, **sizes))
    return StreamTrainer(model, arguments, train_dataset=loader.stream(style="transformers"))


def train(trainer: StreamTrainer) -> None:
    trainer.train(resume_from_checkpoint=any(Path(trainer.args.output_dir).glob("checkpoint-*")))


if __name__ == "__main__":
    train(make_trainer(sys.argv[1], sys.argv[2]))
