"""Each part of the CUDA path against the float32 reference on the CPU. `make test-gpu` runs these."""

import pytest
import torch

from runner.data import Loader
from runner.models.built_in import BuiltInModel
from runner.models.decoder import Decoder
from runner.models.model import MicroBatch, seeded
from runner.models.presets import PRESETS
from runner.train import feed
from runner.train.folder import Run
from runner.train.ranks.world import World
from runner.train.step import Trainer
from tests.support.commands import losses, runner, spawn
from tests.support.faulty_model import MODEL
from tests.support.models import CASES, gradients, micro_batch, small_model
from tests.support.runs import train, train_arguments

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
WITH_OPTIONS = {"qkv_bias": True, "qk_norm": True, "sliding_window": 40, "sliding_layers": (1,)}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    ("bf16", "compiled", "recompute"),
    [(False, False, False), (True, False, True), (True, True, False), (True, True, True)],
)
@pytest.mark.parametrize("shape", [{}, WITH_OPTIONS], ids=["llama", "options"])
def test_loss_and_gradients(request, case, bf16, compiled, recompute, shape):
    batch, reference, model = (
        micro_batch(request, *case, seq_len=256),
        small_model(**shape),
        small_model(**shape).to(GPU),
    )
    expected = BuiltInModel(reference)(batch)
    model.recompute = recompute
    flash = case == CASES[0]
    found = BuiltInModel(model).configure(bf16, compiled)(
        feed.to_device(MicroBatch(*batch[:3]) if flash else batch, GPU)
    )
    assert found.item() == pytest.approx(expected.item(), rel=1e-2 if bf16 else 1e-4)
    ours, theirs = gradients(model, found), gradients(reference, expected)
    assert (ours - theirs).norm() / theirs.norm() < (0.06 if bf16 else 1e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_a_step_neither_recompiles_nor_waits_for_the_device(story_data, tmp_path, masked):
    assert train(story_data, tmp_path, "--steps", 1).ok
    world, loader = World(0, 1, GPU, True, True), Loader(story_data, 128, 7, document_mask=masked)
    trainer = Trainer(BuiltInModel(small_model()), Run(str(tmp_path)).existing_state().recipe, world, False)
    batches = [feed.micro_batches(loader[step], 4, masked, world) for step in (0, 1, 2, len(loader) - 1)]
    assert batches[0][0].inputs.is_pinned()
    results = [trainer.step(number, batch, 1e-3, False) for number, batch in enumerate(batches[:2])]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            results += [trainer.step(2 + number, batch, 1e-3, False) for number, batch in enumerate(batches[2:])]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [result().targets for result in results] == [
        sum(int((micro.targets != -100).sum()) for micro in batch) for batch in batches
    ]


def test_a_seeded_block_repeats_and_leaves_the_gpus_generator_as_it_was():
    before, draws = torch.cuda.get_rng_state(GPU), []
    for _ in range(2):
        with seeded(5, GPU):
            draws.append(torch.rand(4, device=GPU).tolist())
    assert draws[0] == draws[1]
    assert torch.equal(torch.cuda.get_rng_state(GPU), before)


def test_the_loss_never_holds_all_the_float32_logits():
    tokens, vocab_size = torch.zeros(32, 1024, dtype=torch.int64, device=GPU), 50_257
    model = BuiltInModel(Decoder(PRESETS["tiny"].architecture, vocab_size).to(GPU)).configure(bf16=True, compiled=True)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        model(MicroBatch(tokens, tokens, tokens)).backward()
    assert torch.cuda.max_memory_allocated() < 4 * tokens.numel() * vocab_size / 2


@pytest.mark.parametrize(
    "flags", [(), ("--document-mask", "--activation-checkpointing"), ("--nproc", 2, "--shard-optimizer")], ids=str
)
def test_a_run_follows_the_cpus_and_resumes(story_data, tmp_path, flags):
    if "--nproc" in flags and torch.cuda.device_count() < 2:
        pytest.skip("nccl needs two GPUs")
    flags = ("--steps", 12, "--seq-len", 128, *flags)
    assert train(story_data, tmp_path / "cpu", *flags).ok
    for stop in (5, 12):
        assert train(story_data, tmp_path / "gpu", *flags, "--device", "cuda", "--stop-after", stop).ok
    for key in ("loss", "val_loss"):
        assert losses(tmp_path / "gpu", key) == pytest.approx(losses(tmp_path / "cpu", key), rel=2e-2)
    assert runner("sample", tmp_path / "gpu", "--prompt", "The", "--device", "cuda").ok.out.startswith("The")


def test_when_one_rank_fails_under_nccl_all_exit(story_data, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("nccl needs two GPUs")
    arguments = train_arguments(story_data, tmp_path, "--model", MODEL, "--nproc", 2, "--device", "cuda")
    spawn("runner", *arguments, "--no-compile", env={"FAULT": "error"}).refused("The model broke.")
