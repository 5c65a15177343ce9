"""`make bench-gpu`: training on one GPU in bf16, beside `transformers` on the same rows."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.chats import write_chats
from benchmarks.measure import GPT2, Bench, Figures, Finding, hub_file, ours, run
from benchmarks.running import train_peer
from formats.tokenizer.chat import CHATML_MARKERS

_SEQ_LEN, _CHATS, _RATE = 2048, 8000, "tokens/s"
_ONE_NCCL_RANK = ("-m", "torch.distributed.run", "--nproc-per-node=1", "--rdzv-backend=c10d")
_ON_LOOPBACK = ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


class _Case(NamedTuple):
    """`peer_rows` are those of one pass of `transformers`, which keeps float32 logits. `mfu` is the target."""

    model: str
    rows: int
    peer_rows: int
    steps: int
    speedup: float | None
    mfu: float


_SMALL, _LARGE = _Case("125m", 16, 16, 45, 1.5, 45), _Case("1b", 32, 4, 9, None, 50)


def gpu(bench: Bench) -> Iterator[Finding]:
    data = bench.packed_prose()
    for case in (_SMALL, _LARGE):
        plain, masked = (_train(bench, data, case, is_masked) for is_masked in (False, True))
        theirs, theirs_masked = (
            train_peer(bench, case.model, "cuda", _SEQ_LEN, case.rows, case.peer_rows, case.steps * 2 // 3, is_masked)
            for is_masked in (False, True)
        )
        name = f"`{case.model}`"
        yield Finding(name, "transformers", plain["rate"], theirs, _RATE, case.speedup, at_least=True)
        yield Finding(f"{name}, MFU", "the target", plain["mfu"], case.mfu, "%", 1, at_least=True)
        yield Finding(f"{name}, `--document-mask`", "without", masked["rate"], plain["rate"], _RATE, 0.9, at_least=True)
        yield Finding(f"{name}, `--document-mask`", "transformers, masked", masked["rate"], theirs_masked, _RATE)
        yield Finding(f"{name}, peak GPU memory", "the plan's estimate", plain["memory"], plain["planned"], "GB")
        yield Finding(f"{name}, to the first step", "with `--document-mask`", plain["first"], masked["first"], "s")
        if case is _SMALL:
            yield from _chats_and_nccl(bench, data, plain)


def _chats_and_nccl(bench: Bench, data: Path, plain: Figures) -> Iterator[Finding]:
    source, chats = write_chats(bench.scratch / "chats.jsonl", bench, [3] * _CHATS), bench.scratch / "packed-chats"
    markers = [word for marker in CHATML_MARKERS for word in ("--add-token", marker)]
    run(ours("tokenmill", "pack", source, "--output", chats, "--tokenizer", hub_file(GPT2), "--kind", "chat", *markers))
    of_chats = _train(bench, chats, _SMALL, is_masked=False)
    yield Finding("`125m` on chats", "on text", of_chats["rate"], plain["rate"], _RATE, 0.9, at_least=True)
    nccl = _train(bench, data, _SMALL, False, *_ONE_NCCL_RANK, *_ON_LOOPBACK)
    yield Finding("`125m` under DDP, one nccl rank", "without", nccl["rate"], plain["rate"], _RATE)
    yield Finding("its first step, compiled before", "the first time", nccl["first"], plain["first"], "s")


def _train(bench: Bench, data: Path, case: _Case, is_masked: bool, *launcher: str) -> Figures:
    """The compiler's cache starts empty with the benchmark, so a model's first run pays for compiling."""
    python = ["env", f"TORCHINDUCTOR_CACHE_DIR={bench.scratch / 'compiled'}", "NCCL_SOCKET_IFNAME=lo", sys.executable]
    settings = (data, bench.out, case.model, _SEQ_LEN, case.rows, case.steps, int(is_masked))
    command = [*python, *launcher, "-m", "benchmarks.probes", "training", *settings]
    return bench.compare({case.model: command})[case.model]
