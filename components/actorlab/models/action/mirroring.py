"""What a horizontal flip does to the labels."""

import re

import numpy as np

from actorlab.core.errors import UserError
from actorlab.video.clips import ClipSettings


def mirrored_classes(classes: list[str], clip: ClipSettings) -> np.ndarray:
    """For each class, the one that it becomes in a mirror."""
    named = [name for pair in clip.flip_swaps for name in set(pair)]
    if unknown := [name for name in named if name not in classes]:
        raise UserError(f"clip.flip_swaps names {unknown}, but the dataset's classes are {classes}.")
    if len(set(named)) < len(named):
        raise UserError("clip.flip_swaps puts one class in two pairs.")
    sided = [name for name in classes if name not in named and _names_a_side(name)]
    if (clip.flip or clip.test_flip) and sided:
        raise UserError(
            f"Clips are mirrored, which would mislabel {sided}. Pair each with its mirror image in "
            "clip.flip_swaps (with itself, if a mirror does not change it), or set clip.flip to false."
        )
    swaps = dict(clip.flip_swaps) | {right: left for left, right in clip.flip_swaps}
    return np.array([classes.index(swaps.get(name, name)) for name in classes])


def _names_a_side(name: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return not {"left", "right"}.isdisjoint(word.lower() for word in words)
