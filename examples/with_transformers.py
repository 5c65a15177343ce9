"""`Loader` under the `Trainer` of transformers. Each epoch has a new order, and the same command resumes within one.

torchrun --nproc-per-node 2 examples/with_transformers.py DATA OUTPUT
"""

import sys
from pathlib import Path

import torch
import transformers

from tokenmill import Loader


def make_trainer(url: str, output: str) -> transformers.Trainer:
    arguments = transformers.TrainingArguments(
        output,
        num_train_epochs=3,
        learning_rate=3e-3,
        eval_strategy="epoch",
        save_steps=5,
        save_total_limit=1,
        dataloader_num_workers=2,
        use_cpu=not torch.cuda.is_available(),
    )
    loader = Loader(url, seq_len=64, batch_size=16, document_mask=True)
    validation = Loader(url, seq_len=64, batch_size=16, document_mask=True, split="val")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=loader.vocab_size, **sizes))
    return transformers.Trainer(model, **loader.for_trainer(arguments, validation))


def train(trainer: transformers.Trainer) -> None:
    trainer.train(resume_from_checkpoint=any(Path(trainer.args.output_dir).glob("checkpoint-*")))


if __name__ == "__main__":
    train(make_trainer(sys.argv[1], sys.argv[2]))
