"""Each part of the CUDA path against the float32 reference on the CPU. `make test-gpu` runs these."""

import json
import os
import subprocess

import pytest
import torch

import tokenmill
from runner.models.configs import PRESETS
from runner.models.decoder import Decoder, attend, block_mask, dense_mask
from runner.models.model import BuiltInModel, MicroBatch, seeded
from runner.train import prefetch
from runner.train.folder import Run
from runner.train.ranks.world import World
from runner.train.step import Trainer
from tests.support.commands import losses, runner, spawn
from tests.support.faulty_model import MODEL
from tests.support.files import ROOT
from tests.support.forks import Forked
from tests.support.models import CASES, gradients, micro_batch, small_model
from tests.support.runs import TINY, TORCHRUN, train, train_arguments
from tokenmill import Loader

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
        prefetch.to_device(MicroBatch(*batch[:3]) if flash else batch, GPU)
    )
    assert found.item() == pytest.approx(expected.item(), rel=1e-2 if bf16 else 1e-4)
    ours, theirs = gradients(model, found), gradients(reference, expected)
    assert (ours - theirs).norm() / theirs.norm() < (0.06 if bf16 else 1e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_a_step_neither_recompiles_nor_waits_for_the_device(story_data, tmp_path, masked):
    assert train(story_data, tmp_path, "--steps", 1).ok
    world, loader = World(0, 1, GPU, True, True), Loader(story_data, 128, 7, document_mask=masked)
    trainer = Trainer(BuiltInModel(small_model()), Run(str(tmp_path)).existing_state().recipe, world, False)
    batches = [prefetch.micro_batches(loader[step], 4, masked, world) for step in (0, 1, 2, len(loader) - 1)]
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
    flags = (*TINY, "--steps", 12, "--seq-len", 128, *flags)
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


@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_masked_kernel_at_the_presets_head_sizes(request, head_dim):
    visible = prefetch.to_device(
        micro_batch(request, "story_data", {"objective": "prefix"}, seq_len=600), GPU
    ).visible()
    parts = [torch.randn(2, heads, 600, head_dim, device=GPU, requires_grad=True) for heads in (4, 2, 2)]
    expected = attend(*parts, dense_mask(visible, 600))
    found = attend(*(part.bfloat16() for part in parts), block_mask(visible, 600)).float()
    direction = torch.randn_like(expected)
    ours, theirs = ((result, *torch.autograd.grad(result, parts, direction)) for result in (found, expected))
    assert max((a - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)) < 0.02


def test_float32_with_grouped_queries_stores_no_scores():
    query, key = (torch.randn(1, heads, 4096, 64, device=GPU, requires_grad=True) for heads in (16, 4))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attend(query, key, key, None).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 4 * 16 * 4096**2 / 2


def test_one_rank_under_torchrun_trains_in_an_nccl_group(story_data, tmp_path):
    flags = (*TINY, "--steps", 8, "--seq-len", 128, "--micro-batch-size", 3, "--document-mask")
    assert train(story_data, tmp_path / "cpu", *flags).ok
    arguments = train_arguments(story_data, tmp_path / "gpu", *flags, "--device", "cuda")
    command = [word.replace("per-node=2", "per-node=1") for word in TORCHRUN]
    env = os.environ | {"NCCL_DEBUG": "VERSION", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*command, *map(str, arguments)], cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, "NCCL version" in done.stdout + done.stderr) == (0, True), done.stderr
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-2)


def train_over_gloo(arguments):
    """nccl refuses two ranks on one GPU. The runner takes a group that is there."""
    store, rank = f"file://{os.environ['TOKENMILL_RENDEZVOUS']}", int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    assert runner(*arguments).ok


def test_two_ranks_on_one_gpu_follow_the_cpu(story_data, tmp_path):
    flags = (*TINY, "--steps", 8, "--seq-len", 128, "--micro-batch-size", 2, "--objective", "prefix")
    assert train(story_data, tmp_path / "cpu", *flags).ok
    arguments = train_arguments(story_data, tmp_path / "gpu", *flags, "--device", "cuda", "--activation-checkpointing")
    assert Forked(train_over_gloo, arguments, ranks=2, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"}).finish().ok
    for key in ("loss", "val_loss"):
        assert losses(tmp_path / "gpu", key) == pytest.approx(losses(tmp_path / "cpu", key), rel=2e-2)


def test_a_batch_moves_to_the_gpu_and_each_documents_loss_is_the_cpus(trained, story_data, tmp_path):
    batch = Loader(story_data, 32, 4)[0]
    assert torch.equal(batch.pin_memory().to(GPU, non_blocking=True).positions.cpu(), batch.positions)
    found = {}
    for device in ("cpu", "cuda"):
        tokenmill.evaluate(trained, story_data, device=device, packing="whole", per_document=tmp_path / device)
        found[device] = [json.loads(line)["loss"] for line in (tmp_path / device).read_text().splitlines()]
    assert found["cuda"] == pytest.approx(found["cpu"], rel=3e-2)
