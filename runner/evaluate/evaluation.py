"""Run a trained model: measure its loss (`runner eval`), or continue a prompt (`runner sample`)."""

import contextlib

import msgspec
import torch
from torch import Tensor

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.open import tokenizers_of
from formats.storage import urls
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import ChatTemplate
from formats.tokenizer.tokenizer import check_compatible
from runner.data.objectives import OBJECTIVES
from runner.data.rows import RowSet
from runner.data.shards import attach_cache
from runner.train.plan import check_covers
from runner.train.prefetch import micro_batch_size
from runner.train.pretrained import Pretrained, open_pretrained
from runner.train.ranks.launch import StopRequest
from runner.train.ranks.world import joined, local_world
from runner.train.scoring import DocumentLosses, Scorer
from schemas.errors import DatasetError, RunError, SettingsError
from schemas.reporter import Reporter
from schemas.run_results import EvalResult
from schemas.train import EvalConfig, MachineConfig, SampleConfig


def evaluate(config: EvalConfig, reporter: Reporter, request: StopRequest) -> EvalResult:
    """Measure a model's loss. It has nothing to save, so it ignores `request`, and a signal simply ends it."""
    with joined(config, reporter) as world, contextlib.ExitStack() as stack:
        snapshots, trained = list(map(Snapshot.open, config.data)), open_pretrained(config.model, world)
        check_compatible(tokenizers_of(snapshots) | {trained.name: trained.tokenizer}, world.reporter.warn)
        row_sets = [_rows_for(trained, snapshot, config, world.reporter) for snapshot in snapshots]
        by_document = {row_set: DocumentLosses(row_set) for row_set in row_sets if config.per_document}
        file = None
        if config.per_document and world.is_main:  # Opened first, so that a bad location costs no evaluation.
            file = stack.enter_context(storage.writer(urls.normalize(config.per_document)))
        if cache := attach_cache((), [rows.shards for rows in row_sets], 0, config.cache_dir, config.cache_size):
            stack.callback(cache.close)
        model = trained.model().to(world.device).configure(world.bf16, world.compiled)
        most_rows = max(int(row_set.counts.sum()) for row_set in row_sets)
        micro_rows = micro_batch_size(config.micro_batch_size, most_rows, row_sets[0].config.seq_len, world)
        result = Scorer(model, config.eval_tokens, micro_rows, world).score(row_sets, by_document)
        for losses in by_document.values():
            losses.write(file, world)
        return result


def _rows_for(trained: Pretrained, snapshot: Snapshot, config: EvalConfig, reporter: Reporter) -> RowSet:
    """Make a split's rows as the model was trained on, apart from what the settings change."""
    root = snapshot.layout.root
    check_covers(trained.vocab_size, snapshot)
    if config.split == "val" and "val" not in snapshot.manifest.splits:
        raise DatasetError(f"{root} has no val split. Give --split train, or pack with --val-fraction.")
    given = {name: getattr(config, name) for name in ("seq_len", "objective", "packing", "document_mask", "overlong")}
    rows = msgspec.structs.replace(trained.rows, **{name: value for name, value in given.items() if value is not None})
    objective = OBJECTIVES[rows.objective]
    first_extra = trained.state.first_sentinel if trained.state else objective.first_extra_id_in(trained.tokenizer)
    row_set = RowSet(snapshot, config.split, rows, first_extra, lambda: trained.tokenizer)
    extra_ids = row_set.objective.extra_ids()
    if extra_ids and first_extra + extra_ids > trained.useful_ids(rows.objective, first_extra):
        raise RunError(
            f"{trained.name} lacks the sentinels for {rows.objective} rows of {rows.seq_len}. "
            "Use the objective and length of its run."
        )
    if row_set.overlong and row_set.overlong_rule != "split":
        reporter.warn(
            f"{row_set.overlong:,} examples of {root} are longer than a row: {row_set.overlong_rule}. "
            "Raise --seq-len to count them whole."
        )
    return row_set


@torch.no_grad()
def sample(config: SampleConfig) -> str:
    """Generate the prompt's continuation and return both, or for a chat the answer alone."""
    device = local_world(MachineConfig(device=config.device)).device
    trained = open_pretrained(config.model)
    tokenizer = trained.full_tokenizer()
    info, prompt = tokenizer.info, config.prompt.encode(errors="surrogateescape").decode(errors="replace")
    stops = {info.eos_id}
    if config.chat:
        template = ChatTemplate(tokenizer)
        ids = template.prompt([{"role": "user", "content": prompt}]).tolist()
        stops.add(template.end_of_turn)
    else:
        ids = _document_start(tokenizer, prompt)
    if not ids:
        raise SettingsError(
            "The prompt gives no token, and the tokenizer has no BOS or EOS to start from. Give a --prompt."
        )

    given = len(ids)
    prefix_length = 0 if OBJECTIVES[trained.rows.objective].is_causal else given
    predict = trained.model().to(device).predictor(prefix_length, device)
    generator = torch.Generator().manual_seed(config.seed)
    for _ in range(config.max_tokens):
        token = _choose(predict(ids)[: info.vocab_size], config, generator)
        if token in stops:
            break
        ids.append(token)
    if config.chat:
        return tokenizer.decode(ids[given:])
    return tokenizer.decode(ids[1:] if ids[0] in (info.bos_id, info.eos_id) else ids)


def _document_start(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Encode a prompt as a document's start. With no prompt and no BOS, that is as in training: after an EOS."""
    bos, eos = tokenizer.info.bos_id, tokenizer.info.eos_id
    ids: list[int] = tokenizer.encode(prompt).tolist()
    if bos is not None:
        return [bos, *ids]
    return ids if ids or eos is None else [eos]


def _choose(logits: Tensor, config: SampleConfig, generator: torch.Generator) -> int:
    if not config.temperature:
        return int(logits.argmax())
    scores, choices = logits.double().cpu().topk(min(config.top_k, len(logits)))
    chances = ((scores - scores[0]) / config.temperature).softmax(0)
    return int(choices[torch.multinomial(chances, 1, generator=generator)])
