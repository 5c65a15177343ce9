"""The learning rate, as a function of the step and the run's length."""

import math

from schemas.run import Extension, RunRecipe


def learning_rate(step: int, recipe: RunRecipe, extension: Extension | None = None) -> float:
    """Give the rate of a step, from 1. It peaks at the end of the warm-up, and reaches its floor at the last step."""
    if step <= recipe.warmup:
        return recipe.lr * step / recipe.warmup
    start = max(recipe.warmup, 1)
    if recipe.schedule == "wsd":
        start = max(start, recipe.steps - round(recipe.steps * recipe.decay_share))
    done = max(step - start, 0) / max(recipe.steps - start, 1)
    height = 1 - done if recipe.schedule == "wsd" else (1 + math.cos(math.pi * done)) / 2
    rate = recipe.lr * (recipe.min_lr_ratio + (1 - recipe.min_lr_ratio) * height)
    if extension and recipe.warmup <= extension.step < step < extension.step + recipe.warmup and extension.lr < rate:
        # A run that had decayed climbs to the longer schedule over a second warm-up.
        return extension.lr + (rate - extension.lr) * (step - extension.step) / recipe.warmup
    return rate
