"""`Loader` in a plain torch loop. The step's number is all that such a loop must save to resume its data.

python examples/own_loop.py DATA
"""

import sys

import torch
import torch.nn.functional as F

from tokenmill import Loader


def main(url: str, steps: int = 100) -> list[float]:
    loader = Loader(url, seq_len=64, batch_size=16)
    model = torch.nn.Sequential(torch.nn.Embedding(loader.vocab_size, 32), torch.nn.Linear(32, loader.vocab_size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for step in range(steps):
        batch = loader[step]
        loss = F.cross_entropy(model(batch.inputs).flatten(0, 1), batch.targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    history = main(sys.argv[1])
    print(f"loss {history[0]:.2f} -> {history[-1]:.2f}")
