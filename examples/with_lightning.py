"""`Loader` under Lightning. Each epoch has a new order, and the same command resumes in the middle of one.

python examples/with_lightning.py DATA OUTPUT DEVICES
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from torch.utils.data import DataLoader

from tokenmill import Batch, Loader, open_dataset

SEQ_LEN, BATCH_SIZE, EPOCHS = 64, 16, 3


class Bigrams(lightning.LightningModule):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.url, vocab_size = url, open_dataset(url).vocab_size
        self.network = torch.nn.Sequential(torch.nn.Embedding(vocab_size, 32), torch.nn.Linear(32, vocab_size))

    def train_dataloader(self) -> DataLoader[Batch]:
        return Loader(self.url, SEQ_LEN, BATCH_SIZE).stream().data_loader(num_workers=2)

    def training_step(self, batch: Batch) -> torch.Tensor:
        """Divide by the ranks' mean number of targets. At an epoch's end, a rank may have only padding."""
        loss = F.cross_entropy(self.network(batch.inputs).flatten(0, 1), batch.targets.flatten(), reduction="sum")
        targets: torch.Tensor = self.trainer.strategy.reduce((batch.targets != -100).sum().float(), reduce_op="mean")
        self.log("loss", loss / targets, on_epoch=True, sync_dist=True)
        return loss / targets

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main(url: str, output: str, devices: int, callbacks: Sequence[Callback] = ()) -> None:
    saving = ModelCheckpoint(output, filename="latest", every_n_train_steps=5, enable_version_counter=False)
    # Given max_epochs, Lightning 2.6 drops the data's state if the run had once resumed at an epoch's last batch.
    steps = EPOCHS * len(Loader(url, SEQ_LEN, BATCH_SIZE))
    trainer = lightning.Trainer(
        default_root_dir=output, devices=devices, max_steps=steps, callbacks=[saving, *callbacks]
    )
    latest = Path(output, "latest.ckpt")
    trainer.fit(Bigrams(url), ckpt_path=latest if latest.exists() else None, weights_only=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
