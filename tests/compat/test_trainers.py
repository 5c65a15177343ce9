"""The stream under Lightning, the `Trainer` of transformers, and torchdata."""

import json
import subprocess
from itertools import islice

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from schemas.errors import SettingsError
from tests.support.commands import pack
from tests.support.files import ROOT, put, stories
from tests.support.runs import TORCHRUN
from tokenmill import Loader


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """In the examples, an epoch of it has 10 steps, and in the last the second rank has only padding."""
    folder = tmp_path_factory.mktemp("trainers")
    held_out = put(folder / "b.jsonl", stories(152)[132:])
    assert pack(put(folder / "a.jsonl", stories(132)), folder / "data", "--val", held_out).ok
    assert len(Loader(folder / "data", 64, 16)) == 10
    assert not Loader(folder / "data", 64, 16, rank=1, world_size=2)[9].segments.any()
    return folder / "data"


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_two_ranks_see_each_row_once_an_epoch_in_a_new_order_across_resumes(data, tmp_path, trainer):
    """It stops within the first epoch, at its end, and within the third."""
    command = [*TORCHRUN[:-1], "tests.support.trainers", trainer, data, tmp_path / "run", "5,10,25"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    of_ranks = [map(json.loads, (tmp_path / f"run-{rank}.jsonl").read_text().splitlines()) for rank in (0, 1)]
    steps = [first + second for first, second in zip(*of_ranks, strict=True)]
    loader = Loader(data, 64, 16)
    assert steps == [loader[step].inputs.tolist() for step in range(30)]
    epochs = [[row for step in steps[start : start + 10] for row in step] for start in (0, 10, 20)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    assert epochs[0] != epochs[1] != epochs[2]
    if trainer == "transformers":
        passes = [json.loads(line) for path in tmp_path.glob("run-val-*") for line in path.read_text().splitlines()]
        expected = [row for batch in Loader(data, 64, 16, split="val") for row in batch.inputs.tolist() if any(row)]
        assert sorted(row for rows in passes for row in rows if any(row)) == sorted(expected * 3)


def llama(vocab_size):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=vocab_size, initializer_range=0.3, **sizes)
    )


def with_flash_attention(model, monkeypatch):
    """Take transformers' own path to flash attention, and put SDPA in the place of its two CUDA kernels."""

    def whole_rows(query, key, value, **options):
        heads = (part.transpose(1, 2) for part in (query, key, value))
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)

    def varlen(query, key, value, cu_seqlens_q, **options):
        texts = zip(*(part.split(cu_seqlens_q.diff().tolist()) for part in (query, key, value)), strict=True)
        return torch.cat([whole_rows(*(part[None] for part in text))[0] for text in texts])

    kernels = (whole_rows, varlen, None, None, None), (dict, dict)
    monkeypatch.setattr(transformers.modeling_flash_attention_utils, "lazy_import_flash_attention", lambda *_: kernels)
    model.config._attn_implementation = "flash_attention_2"


@pytest.mark.parametrize("flash", [False, True])
def test_a_causal_model_gives_a_packed_batch_the_loss_of_its_examples_one_by_one(pair_data, monkeypatch, flash):
    loader = Loader(pair_data, 128, 2)
    model, batch = llama(loader.vocab_size), loader[0]
    assert batch.segments.max() > 1
    assert model.config.use_cache
    examples = batch.cu_seqlens.diff().tolist()
    logits = torch.cat([model(inputs[None]).logits[0] for inputs in batch.inputs.flatten().split(examples)])
    expected = F.cross_entropy(logits, batch.targets.flatten())
    if flash:
        with_flash_attention(model, monkeypatch)
    arguments = next(iter(loader.stream(style="transformers")))
    torch.testing.assert_close(model(**arguments).loss, expected)
    needed = "cu_seq_lens_q" if flash else "use_cache"
    assert abs(model(**{key: arguments[key] for key in arguments.keys() - {needed}}).loss - expected) > 0.01


def arguments_for(folder, **options):
    return transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_one_rank_takes_the_loaders_steps_in_any_passes_and_resumes_with_others(data, tmp_path, workers):
    loader, seen = Loader(data, 64, 12, objective="fim"), []

    def train(rows_a_pass, resumes_from):
        options = {"dataloader_num_workers": workers, "dataloader_persistent_workers": bool(workers), "save_steps": 17}
        arguments = arguments_for(tmp_path, num_train_epochs=3, per_device_train_batch_size=rows_a_pass, **options)
        trainer = transformers.Trainer(llama(loader.vocab_size), **loader.for_trainer(arguments))
        trainer.model.register_forward_pre_hook(
            lambda model, _, given: seen.extend(
                (trainer.state.global_step, row) for row in given["input_ids"].tolist()
            ),
            with_kwargs=True,
        )
        seen.clear()
        trainer.train(resumes_from)
        return [(step, row) for step, row in seen if any(row)], trainer.model.lm_head.weight

    expected = [(step, row) for step in range(3 * len(loader)) for row in loader[step].inputs.tolist() if any(row)]
    unbroken, weights = train(8, None)
    assert unbroken == expected
    resumed, resumed_weights = train(4, str(tmp_path / "checkpoint-17"))
    assert resumed == [(step, row) for step, row in expected if step >= 17]
    torch.testing.assert_close(resumed_weights, weights)


def test_the_trainers_loss_is_that_of_the_validation_split(data, tmp_path):
    loader, validation = Loader(data, 64, 16), Loader(data, 64, 64, split="val", document_mask=True)
    model, arguments = llama(loader.vocab_size), arguments_for(tmp_path, per_device_eval_batch_size=64)
    (batch,) = validation.stream(style="transformers")
    found = transformers.Trainer(model, **loader.for_trainer(arguments, validation)).evaluate()["eval_loss"]
    assert found == pytest.approx(model(**batch).loss.item(), rel=1e-5)


def test_the_trainer_is_told_what_it_needs(data, tmp_path):
    loader, arguments = Loader(data, 64, 16), arguments_for(tmp_path, per_device_train_batch_size=1)
    for dataset in (loader, loader.stream(style="transformers")):
        trainer = transformers.Trainer(llama(loader.vocab_size), arguments, lambda batches: batches[0], dataset)
        with pytest.raises(SettingsError, match="for_trainer"):
            trainer.train()
    with pytest.raises(SettingsError, match="takes 2 of 8 rows"):
        loader.for_trainer(arguments_for(tmp_path, gradient_accumulation_steps=4))
    keywords = loader.for_trainer(arguments_for(tmp_path))
    keywords["args"].train_sampling_strategy = "random"
    with pytest.raises(SettingsError, match="sampler has changed"):
        transformers.Trainer(llama(loader.vocab_size), **keywords).train()


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda loader: loader,
        lambda loader: loader.stream(),
        lambda loader: DataLoader(loader, batch_size=None),
        lambda loader: DataLoader(loader.stream(), batch_size=None, num_workers=2),
        lambda loader: DataLoader(loader.stream(), batch_size=None, num_workers=2, persistent_workers=True),
    ],
)
def test_under_lightning_each_epoch_is_the_next_and_a_batch_has_a_size(data, tmp_path, wrapped):
    loader, seen = Loader(data, 64, 16), []

    class Recorder(lightning.LightningModule):
        def training_step(self, batch):
            seen.append(batch.inputs.tolist())
            self.log("first", batch.inputs[0, 0].float(), on_epoch=True)

        def configure_optimizers(self):
            return None

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    lightning.Trainer(default_root_dir=tmp_path, max_epochs=3, **options).fit(Recorder(), wrapped(loader))
    assert seen == [loader[step].inputs.tolist() for step in range(30)]


@pytest.mark.parametrize("workers", [0, 3])
def test_torchdata_resumes_a_stream(data, workers):
    loader = Loader(data, 64, 16)
    first, second = (StatefulDataLoader(loader.stream(), batch_size=None, num_workers=workers) for _ in range(2))
    first.dataset.set_epoch(1)
    batches = list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    batches += [*second, *second]
    assert [batch.inputs.tolist() for batch in batches] == [loader[step].inputs.tolist() for step in range(10, 30)]


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda loader: loader,
        lambda loader: loader.stream().data_loader(num_workers=1),
        lambda loader: StatefulDataLoader(loader.stream(), batch_size=None, num_workers=2),
    ],
)
def test_lightning_resumes_within_a_later_epoch_and_validates_on_the_same_rows(data, tmp_path, wrapped):
    seen, validated = [], []

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            seen.append(batch.inputs.tolist())
            return self.weight * 1

        def validation_step(self, batch):
            validated.append(batch.inputs.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "num_sanity_val_steps": 0}
    for steps, checkpoint in ((14, None), (30, tmp_path / "step=14.ckpt")):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=14, save_top_k=-1)
        loaders = wrapped(Loader(data, 64, 16)), wrapped(Loader(data, 64, 64, split="val"))
        lightning.Trainer(max_steps=steps, callbacks=[saving], **options).fit(
            Recorder(), *loaders, ckpt_path=checkpoint
        )
    loader = Loader(data, 64, 16)
    assert seen == [loader[step].inputs.tolist() for step in range(30)]
    assert len(validated) >= 3
    assert all(rows == validated[0] for rows in validated)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "multiprocessing_context": "forkserver"}], ids=str
)
def test_lightning_is_refused_a_resume_that_would_start_the_batches_over(data, tmp_path, options):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            next(iter(Loader(data, 64, 16)))  # A loader that the model reads itself is none of Lightning's.
            return self.weight * 1

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(batches, epochs, checkpoint=None):
        settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=epochs, num_sanity_val_steps=0, **settings)
        trainer.fit(Model(), batches, DataLoader(Loader(data, 64, 200), None), ckpt_path=checkpoint)
        return trainer

    fit(DataLoader(Loader(data, 64, 16), None), 2).save_checkpoint(checkpoint := tmp_path / "a.ckpt")
    for dataset in (Loader(data, 64, 16), Loader(data, 64, 16).stream()):
        with pytest.raises(SettingsError, match="would start over.*data_loader"):
            fit(DataLoader(dataset, None, **options), 3, checkpoint)
    remedied = Loader(data, 64, 16).stream().data_loader(**options)
    assert fit(remedied, 3, checkpoint).global_step == 30
    assert remedied.state_dict()["epoch"] == 2


def test_workers_that_are_no_forks_serve_the_trainer_and_refuse_it_a_stream(data, tmp_path):
    loader, options = (
        Loader(data, 64, 16),
        {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "forkserver"},
    )
    arguments = arguments_for(tmp_path, max_steps=1, **options)
    assert transformers.Trainer(llama(loader.vocab_size), **loader.for_trainer(arguments)).train().global_step == 1
    trainer = transformers.Trainer(
        llama(loader.vocab_size), arguments, train_dataset=loader.stream(style="transformers")
    )
    with pytest.raises(SettingsError, match="for_trainer"):
        trainer.train()
