"""The learning rate, as a function of the step alone, so that there is no state to save."""

import math

from actorlab.training.settings import TrainSettings


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Steps count from 0."""
    if step < settings.warmup_steps:
        risen = (step + 1) / settings.warmup_steps
        return settings.lr * (settings.warmup_from + (1 - settings.warmup_from) * risen)
    if settings.schedule == "steps":
        return settings.lr * 0.1 ** sum(step >= drop for drop in settings.drop_at)
    done = (step - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    return settings.lr * (1 + math.cos(math.pi * done)) / 2
