"""Sum up a plan for a person: its tokens and epochs, and what it asks of the machine."""

import torch

from runner.data.rows import RowSet
from runner.models.loss import LOGITS_AT_ONCE
from runner.models.model import Model
from runner.train.plan import Plan
from runner.train.ranks.world import World
from schemas.run_results import PlannedSplit, RunPlan
from schemas.train import TrainConfig

_GPU_SIZED = 80_000_000  # Parameters. `125m` has more with any vocabulary.
_MOST_EPOCHS = 4  # Up to here, repeated data is nearly as good as new (Muennighoff et al. 2023).


def summarize(plan: Plan, config: TrainConfig, model: Model, micro_rows: int, world: World) -> RunPlan:
    recipe, steps = plan.recipe, plan.steps
    parameters = sum(weight.numel() for weight in model.parameters())
    data, tokens = [], 0.0
    for row_set, order, taken in zip(steps.row_sets, steps.orders, steps.taken(recipe.steps), strict=True):
        tokens += taken * row_set.slots / order.total
        data.append(_split(row_set, int(row_set.shards.table.tokens.sum()), epochs=taken / order.total))
    device_warning = _device_warning(config, parameters, world)
    warnings = [device_warning, *map(_repeat_warning, data)]
    return RunPlan(
        data=data,
        validation=[_split(row_set, row_set.slots, epochs=1.0) for row_set in plan.validation],
        model=str(recipe.model or recipe.init_from),
        parameters=parameters,
        vocab_size=plan.state.vocab_size,
        objective=recipe.rows.objective,
        document_mask=recipe.rows.document_mask,
        steps=recipe.steps,
        epoch_steps=steps.epoch_steps,
        batch_size=recipe.batch_size,
        seq_len=recipe.rows.seq_len,
        tokens=round(tokens),
        padding=1 - tokens / (recipe.steps * recipe.batch_size * recipe.rows.seq_len),
        schedule=recipe.schedule,
        lr=recipe.lr,
        warmup=recipe.warmup,
        ranks=world.size,
        device=world.device.type,
        bf16=world.bf16,
        compiled=world.compiled,
        micro_batch_size=micro_rows,
        memory=_memory(plan, config, parameters, micro_rows * recipe.rows.seq_len, world),
        warning=device_warning,
        warnings=[warning for warning in warnings if warning],
        fork=str(plan.state.fork) if plan.state.fork else None,
        mixture=list(plan.state.mixture),
        skips=list(plan.state.skips),
    )


def _split(row_set: RowSet, tokens: int, epochs: float) -> PlannedSplit:
    return PlannedSplit(
        url=row_set.snapshot.layout.root,
        id=row_set.snapshot.manifest.id,
        split=row_set.split,
        tokens=tokens,
        packing=row_set.packing,
        epochs=epochs,
        run_tokens=round(epochs * row_set.slots),
        overlong=row_set.overlong,
        overlong_rule=row_set.overlong_rule,
    )


def _repeat_warning(split: PlannedSplit) -> str | None:
    if split.epochs <= _MOST_EPOCHS:
        return None
    return (
        f"the run repeats {split.url} for {split.epochs:,.1f} epochs, and beyond {_MOST_EPOCHS} a model gains less "
        "and less from data. Lower its weight, shorten the run, or add data"
    )


def _device_warning(config: TrainConfig, parameters: int, world: World) -> str | None:
    if world.device.type == "cuda":
        return None if torch.cuda.is_available() else "torch finds no GPU here, so the run itself would be refused"
    if parameters < _GPU_SIZED:
        return None
    warning = "this model is sized for a GPU, and trains on the CPU"
    if config.device == "auto":
        return f"{warning}, since torch finds no GPU. Give --device cuda to fail instead"
    return warning


def _memory(plan: Plan, config: TrainConfig, parameters: int, tokens: int, world: World) -> float:
    """Estimate a rank's bytes: weights, gradients, two moments, what the backward pass keeps, and logits in hand."""
    moment_holders = world.size if config.shard_optimizer else 1
    state = parameters * (8 + 8 / moment_holders + 2 * world.bf16)
    shape, vocab_size = plan.state.architecture, plan.state.vocab_size
    if shape is None:
        return state + 12 * tokens * vocab_size
    activation_bytes = 2 if world.bf16 else 4
    layer = 8 * shape.hidden + activation_bytes * (6 * shape.hidden + 4 * shape.feed_forward)
    kept = 4 * shape.hidden * shape.layers + layer if config.activation_checkpointing else layer * shape.layers
    head = 8 * min(tokens * vocab_size, LOGITS_AT_ONCE[world.device.type]) + 8 * vocab_size * shape.hidden
    return state + tokens * kept + head
