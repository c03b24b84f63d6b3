"""The learning rate as a function of progress in tokens."""

import math

from k3train.config.optim import OptimConfig


def learning_rate(config: OptimConfig, progress: float) -> float:
    """`progress` is the share of all tokens that will have been seen once this step is done."""
    if progress < config.warmup:
        return config.lr * progress / config.warmup
    end = config.horizon
    start = config.warmup if config.schedule == "cosine" else max(config.warmup, end * (1 - config.cooldown))
    decayed = (min(progress, end) - start) / (end - start) if min(progress, end) > start else 0.0
    height = (1 + math.cos(math.pi * decayed)) / 2 if config.schedule == "cosine" else 1 - decayed
    return config.lr * (config.final_lr + (1 - config.final_lr) * height)
