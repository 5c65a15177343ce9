"""The stage that bundles each shard's documents, and the choice of the bundles that go to each partition."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import xxhash
from numpy.typing import NDArray

from formats.dataset.layout import Layout
from formats.documents import Int64, offsets_of, spread
from formats.shard.reader import Shard
from pipelines.job.curating.opening import TOKEN_RUNS
from pipelines.job.mixing import sampling
from pipelines.job.mixing.inputs import Mixture
from pipelines.job.stage import FinishedStage, Stage, TaskContext
from pipelines.job.state import write_parts
from schemas.errors import SettingsError
from schemas.manifest import TokenizerInfo
from schemas.mix import BundleReceipt, BundleTask, MixSettings

_MOST_EPOCHS = 10_000
_LARGEST_MISS = 0.05  # Of a dataset's share of the tokens.


def document_hashes(shard: Shard, tokenizer: TokenizerInfo) -> NDArray[np.uint64]:
    """Hash each document's ids, alike in any width and with or without its BOS and EOS."""
    hashes, bos, eos = [], tokenizer.bos_id, tokenizer.eos_id
    for start, stop in shard.runs(0, len(shard), *TOKEN_RUNS):
        documents = shard.documents(start, stop)
        tokens, starts, stops = documents.tokens.astype("<u4"), documents.offsets[:-1], documents.offsets[1:]
        view, edges = tokens.data, (starts + (tokens[starts] == bos), stops - (tokens[stops - 1] == eos))
        hashes += [xxhash.xxh3_64_intdigest(view[a:b]) for a, b in zip(*(edge.tolist() for edge in edges), strict=True)]
    return np.array(hashes, np.uint64)


def _bundle(task: BundleTask, context: TaskContext) -> BundleReceipt:
    mixture: Mixture = context.tools
    shard, source = mixture.open(task), mixture.settings.inputs[task.dataset]
    lengths, documents = np.diff(shard.offsets), np.arange(len(shard))
    tokens, copies, edges = task.shard.tokens, 0, np.array([0, len(shard)])
    if task.split == "train":
        documents = sampling.shuffled(len(shard), mixture.settings.seed, "bundle", task.index)
        if len(held_out := mixture.validation):
            hashes = document_hashes(shard, source.manifest.tokenizer)
            is_copy = held_out.take(held_out.searchsorted(hashes), mode="clip") == hashes
            documents, tokens, copies = documents[~is_copy[documents]], int(lengths[~is_copy].sum()), int(is_copy.sum())
        documents = documents[: np.searchsorted(lengths[documents].cumsum(), source.offered * task.shard.tokens) + 1]
        edges = sampling.bundle_edges(lengths[documents], source.bundle_tokens)
    context.advance(task.size)
    return BundleReceipt(
        key=task.key,
        job=context.job.name,
        files=write_parts(Layout(context.job.output), task.key, 2, [documents, edges]),
        sizes=np.diff(offsets_of(lengths[documents])[edges]).tobytes(),
        tokens=tokens,
        validation_copies=copies,
    )


BUNDLE = Stage("Bundle", "Sampling", BundleTask, BundleReceipt, None, _bundle, load=Mixture)


def wanted_tokens(settings: MixSettings, available: list[int]) -> list[int]:
    """Give the tokens to take of each dataset, which has so many. `settings` needs no inputs."""
    weights = [Fraction(weight) for weight in settings.shares or available]
    total = sum(weights) or 1
    most = min((has * total / weight for has, weight in zip(available, weights, strict=True) if weight), default=0)
    return [round((settings.tokens or most) * weight / total) for weight in weights]


def check_epochs(name: str, wanted: int, available: int) -> None:
    if wanted > _MOST_EPOCHS * available:
        raise SettingsError(
            f"{name} has {available:,} tokens to train on, so its {wanted:,} in the mixture would repeat it over "
            f"{_MOST_EPOCHS:,} times. Lower its weight or --tokens."
        )


def training_receipts(
    bundled: FinishedStage[BundleTask, BundleReceipt], datasets: int
) -> list[dict[int, BundleReceipt]]:
    """Give the receipts of each dataset's training shards, by their tasks' indexes."""
    receipts: list[dict[int, BundleReceipt]] = [{} for _ in range(datasets)]
    for task, receipt in zip(bundled.tasks, bundled.receipts, strict=True):
        if task.split == "train":
            receipts[task.dataset][task.index] = receipt
    return receipts


def training_routes(settings: MixSettings, bundled: FinishedStage[BundleTask, BundleReceipt]) -> Iterator[Int64]:
    """Yield for each dataset its rows of a shard's task, a partition, a bundle that goes there, and its tokens."""
    by_dataset = training_receipts(bundled, len(settings.inputs))
    available = [sum(receipt.tokens for receipt in receipts.values()) for receipts in by_dataset]
    for number, (receipts, wanted) in enumerate(zip(by_dataset, wanted_tokens(settings, available), strict=True)):
        if settings.shares and not settings.shares[number]:
            continue
        name, by_shard = settings.inputs[number].name, [np.frombuffer(each.sizes, "<i8") for each in receipts.values()]
        sizes = np.concatenate(by_shard)
        if not len(sizes) or sizes.sum() < min(wanted, available[number]):
            raise SettingsError(
                f"Most training documents of {name} are validation documents too, in it or in another dataset. "
                "Pack the datasets with the same --val-fraction, or leave this one out."
            )
        check_epochs(name, wanted, available[number])
        shard_tokens = np.array([receipt.tokens for receipt in receipts.values()])
        chosen = sampling.choose(by_shard, shard_tokens, wanted, settings.seed, "choose", number)
        if not len(chosen):
            raise SettingsError(
                f"{name} would have {wanted:,} tokens in the mixture, which is too few for one of its documents. "
                "Raise its weight or --tokens."
            )
        shards, bundles = spread(np.array(list(map(len, by_shard))))
        partitions = sampling.partitions_of(sizes[chosen], settings.partitions)
        yield np.column_stack([np.array(list(receipts))[shards[chosen]], partitions, bundles[chosen], sizes[chosen]])


def check_shares(settings: MixSettings, routes: list[Int64]) -> None:
    """Refuse what `training_routes` gave if whole documents make it another mixture than the weights ask for."""
    weighted = [(each.name, share) for each, share in zip(settings.inputs, settings.shares, strict=False) if share]
    tokens = [int(rows[:, 3].sum()) for rows in routes]
    for (name, share), own in zip(weighted, tokens, strict=False):
        if abs(own / sum(tokens) - share) > _LARGEST_MISS:
            raise SettingsError(
                f"{name} would have {own / sum(tokens):.0%} of the tokens where its weight asks for {share:.0%}, since "
                "no document is cut. Give more --tokens, or leave out the longest with `tokenmill curate --max-tokens`."
            )
