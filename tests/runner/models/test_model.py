"""The decoder, its masks and its loss."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from runner.models import decoder
from runner.models.configs import PRESETS
from runner.models.decoder import Decoder, block_mask, dense_mask, visible_keys, within_window
from runner.models.model import LOGITS_AT_ONCE, BuiltInModel, CustomModel, MicroBatch
from runner.train import prefetch, step
from runner.train.folder import Run
from runner.train.loop import peak_flops
from runner.train.ranks.world import World
from tests.support.faulty_model import MODEL
from tests.support.models import CASES, gradients, micro_batch, small_model
from tests.support.runs import slow
from tokenmill import Loader

CPU = World(0, 1, torch.device("cpu"))


def logits_of(model, batch, inputs=None):
    with torch.no_grad():
        return model(batch.inputs if inputs is None else inputs, batch.positions, batch.visible())


@pytest.fixture(params=CASES, ids=str)
def batch(request):
    return micro_batch(request, *request.param)


def test_the_presets_have_the_sizes_of_their_names():
    with torch.device("meta"):
        models = {name: Decoder(preset.architecture, 50257) for name, preset in PRESETS.items()}
    sizes = {name: sum(map(torch.numel, model.parameters())) for name, model in models.items()}
    assert [sizes[name] for name in ("125m", "350m", "1b")] == pytest.approx([125e6, 350e6, 1e9], rel=0.02)


def test_the_mask_is_the_rule(batch):
    mask, segments, prefix = (
        dense_mask(batch.visible(), 96)[0, 0],
        batch.segments[0].tolist(),
        batch.prefix[0].tolist(),
    )
    for query, segment in enumerate(segments):
        if segment:
            assert mask[query].tolist() == [
                other == segment and (key <= query or (prefix[key] and prefix[query]))
                for key, other in enumerate(segments)
            ]
    assert mask.any(1).all()


def test_no_position_sees_a_token_that_it_must_predict(batch):
    model, checked = small_model(), 0
    before = logits_of(model, batch)
    for place in (batch.targets[0, :-1] != -100).nonzero().flatten().tolist():
        inputs = batch.inputs.clone()
        inputs[0, place + 1] += 1
        assert torch.equal(logits_of(model, batch, inputs)[0, place], before[0, place])
        checked += 1
    assert checked > 5


def test_changing_one_example_leaves_the_others_logits_and_the_prefix_attends_both_ways(request):
    batch, model = micro_batch(request, "pair_data", {"objective": "prefix"}), small_model()
    second = batch.segments[0] == 2
    inputs = batch.inputs.clone()
    inputs[0, (second & batch.prefix[0]).nonzero().max()] += 1
    changed = (logits_of(model, batch, inputs) != logits_of(model, batch))[0].any(1)
    assert torch.equal(changed, second)


def test_a_packed_batch_has_the_loss_of_its_examples_one_by_one(batch):
    model, total = small_model(), 0.0
    for row in range(len(batch.inputs)):
        for number in range(1, int(batch.segments[row].max()) + 1):
            inputs, targets, prefix = (
                field[row, batch.segments[row] == number][None] for field in (batch.inputs, batch.targets, batch.prefix)
            )
            visible = visible_keys(torch.ones_like(inputs), prefix) if prefix.any() else None
            total += F.cross_entropy(
                model(inputs, torch.arange(inputs.shape[1])[None], visible)[0], targets[0], reduction="sum"
            ).item()
    assert BuiltInModel(model)(batch).item() == pytest.approx(total, rel=1e-5)


def test_flex_attention_agrees_with_masked_sdpa(batch, monkeypatch):
    model = small_model()
    expected = logits_of(model, batch)
    monkeypatch.setattr(decoder, "dense_mask", block_mask)
    torch.testing.assert_close(logits_of(model, batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", [*range(5), *map(slow, range(5, 20))])
def test_the_blocks_of_a_mask_are_those_that_torch_finds_from_every_pair(seed):
    """On the CPU flex attention reads only the rule. On a GPU it never looks at a block that is not listed."""
    rng = random.Random(seed)
    length, window = rng.choice([100, 128, 700, 1024]), rng.choice([3, 200, 400, 5000])
    segments, prefix = torch.zeros(2, length, dtype=torch.int64), torch.zeros(2, length, dtype=torch.bool)
    for row in range(2):
        for number, start in enumerate([0, *sorted(rng.sample(range(length), rng.choice([0, 1, 3, 30])))], 1):
            segments[row, start:] = number
            prefix[row, start:] = torch.arange(length - start) < rng.choice([0, 5, 300])

    def sees(row, head, query, key):
        in_order = (key <= query) | (prefix[row, query] & prefix[row, key])
        return (segments[row, query] == segments[row, key]) & in_order & ((query - key).abs() < window)

    visible = within_window(visible_keys(segments, prefix), window, segments, length)
    assert torch.equal(dense_mask(visible, length), create_mask(sees, 2, 1, length, length, "cpu"))
    ours, theirs = block_mask(visible, length), create_block_mask(sees, 2, None, length, length, "cpu")
    for found, expected in zip(ours.as_tuple()[2:10], theirs.as_tuple()[2:10], strict=True):
        assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("recompute", "bf16", "tied"), [(False, False, True), (True, False, False), (False, True, True)]
)
def test_the_chunked_loss_has_the_gradients_of_the_plain_one(request, monkeypatch, recompute, bf16, tied):
    monkeypatch.setitem(LOGITS_AT_ONCE, "cpu", 1)
    batch, model = micro_batch(request, "story_data", {"objective": "prefix"}, rows=8), small_model(tied=tied)
    assert (batch.targets != -100).sum() > 128
    logits = model(batch.inputs, batch.positions, batch.visible())
    plain = gradients(model, F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), reduction="sum") / 7)
    model.recompute = recompute
    ours = gradients(model, BuiltInModel(model).configure(bf16, compiled=False)(batch) / 7)
    assert (ours - plain).norm() / plain.norm() < (0.05 if bf16 else 1e-5)


@pytest.mark.slow
def test_compiled_steps_give_the_same_gradients_and_never_recompile(story_data, monkeypatch):
    """Traced as on a GPU, though run by torch's own kernels."""
    original = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *arguments, **options: original(*arguments, backend="aot_eager", **options)
    )
    torch.compiler.reset()
    loader, models = Loader(story_data, 32, 7, split="val", document_mask=True), (small_model(), small_model())
    compiled, world = (
        BuiltInModel(models[0]).configure(bf16=False, compiled=True),
        World(0, 1, torch.device("cpu"), compiled=True),
    )
    for number, at in enumerate((0, 1, len(loader) - 1)):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            ours = gradients(models[0], sum(map(compiled, prefetch.micro_batches(loader[at], 3, True, world))))
        plain = gradients(
            models[1], sum(map(BuiltInModel(models[1]), prefetch.micro_batches(loader[at], 7, True, CPU)))
        )
        assert (ours - plain).norm() / plain.norm() < 1e-5
    torch.compiler.reset()


def test_a_batch_without_targets_has_no_loss_and_no_gradient():
    zeros, model = torch.zeros(1, 8, dtype=torch.int64), small_model()
    value = BuiltInModel(model)(MicroBatch(zeros, zeros - 100, zeros, zeros, zeros.bool()))
    assert (value.item(), gradients(model, value).abs().max()) == (0, 0)


def test_remembered_keys_give_the_same_features():
    model, inputs, places = small_model(), torch.arange(1, 7)[None], torch.arange(6)[None]
    pasts = [[] for _ in model.layers]
    parts = [model.features(inputs[:, a:b], places[:, a:b], None, pasts) for a, b in ((0, 4), (4, 5), (5, 6))]
    torch.testing.assert_close(torch.cat(parts, 1), model.features(inputs, places, None))


@pytest.mark.slow
def test_ddp_neither_cuts_a_compiled_layer_nor_holds_gradients_twice(trained, story_data, tmp_path, monkeypatch):
    graphs, original = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda *arguments, **options: original(*arguments, backend=counting, **options)
    )
    monkeypatch.setattr(step, "DistributedDataParallel", partial(step.DistributedDataParallel, bucket_cap_mb=0.01))
    torch.compiler.reset()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, world = small_model(), World(0, 1, torch.device("cpu"), compiled=True, has_group=True)
        trainer = step.Trainer(BuiltInModel(model), Run(str(trained)).existing_state().recipe, world, False)
        batch, places = prefetch.micro_batches(Loader(story_data, 32, 4)[0], 2, False, world), []
        for number in range(4):
            trainer.step(number, batch, 1e-3, False)
            places.append([weight.grad.data_ptr() for weight in model.parameters()])
    finally:
        torch.distributed.destroy_process_group()
        torch.compiler.reset()
    assert len(graphs) == 3  # A layer, the last norm and the loss.
    assert places[2] == places[3]
    assert torch._dynamo.config.optimize_ddp


def test_the_residual_stream_has_the_precision_of_autocast(batch):
    model, seen = small_model(), []
    model.layers[0].register_forward_hook(lambda layer, inputs, output: seen.append((inputs[0].dtype, output.dtype)))
    losses = [BuiltInModel(model).configure(bf16, compiled=False)(batch).item() for bf16 in (False, True)]
    assert seen == [(torch.float32,) * 2, (torch.bfloat16,) * 2]
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)


@pytest.mark.parametrize(
    ("card", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_cards_peak_is_found_by_its_whole_name(card, peak):
    assert peak_flops(card) == (peak and peak * 1e12)


def test_a_users_model_with_an_unused_weight_trains_on_a_single_rank_of_a_group(trained, story_data, tmp_path):
    model, world = CustomModel(MODEL, 700, 32), World(0, 1, torch.device("cpu"), has_group=True)
    model.network.unused = torch.nn.Parameter(torch.ones(2, 2))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        trainer = step.Trainer(model, Run(str(trained)).existing_state().recipe, world, False)
        batch = prefetch.micro_batches(Loader(story_data, 32, 4)[0], 2, False, world)
        losses = [trainer.step(number, batch, 1e-2, False)().loss for number in range(3)]
    finally:
        torch.distributed.destroy_process_group()
    assert losses[2] < losses[0]
    assert torch.equal(model.network.unused, torch.ones(2, 2))
