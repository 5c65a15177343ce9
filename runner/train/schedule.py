"""The learning rate, as a function of the step and the run's length."""

import math

from schemas.run import RunState


def learning_rate(step: int, state: RunState) -> float:
    """Give the rate of a step, from 1. It peaks at the end of the warm-up, and reaches its floor at the last step."""
    recipe, length = state.recipe, state.length_at(step)
    if step <= recipe.warmup:
        return recipe.lr * step / recipe.warmup
    start = max(recipe.warmup, 1)
    if recipe.schedule == "wsd":
        start = max(start, length - round(length * recipe.decay_share))
    done = max(step - start, 0) / max(length - start, 1)
    height = 1 - done if recipe.schedule == "wsd" else (1 + math.cos(math.pi * done)) / 2
    rate = recipe.lr * (recipe.min_lr_ratio + (1 - recipe.min_lr_ratio) * height)
    extension = next((earlier for earlier in reversed(state.extensions) if earlier.step < step), None)
    if extension and recipe.warmup <= extension.step and step < extension.step + recipe.warmup and extension.lr < rate:
        # A run that had decayed climbs to the longer schedule over a second warm-up.
        return extension.lr + (rate - extension.lr) * (step - extension.step) / recipe.warmup
    return rate
