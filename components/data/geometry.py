"""What can be wrong with a box."""

import numpy as np
import pandas as pd

from actorlab.components.data.tables import BOX

# A box may reach past the picture's edge, but this far out it must be in pixels.
FURTHEST_REACH = 5


def measure(boxes: pd.DataFrame) -> dict[str, np.ndarray]:
    """For each box: its furthest coordinate, its shorter side, and whether any of it is in the picture.

    A box in pixels counts as in the picture, so that its reach is its one fault.
    """
    x1, y1, x2, y2 = (boxes[corner].to_numpy(float) for corner in BOX)
    reach = np.fmax(np.fmax(abs(x1), abs(y1)), np.fmax(abs(x2), abs(y2)))
    outside = (x1 >= 1) | (y1 >= 1) | (x2 <= 0) | (y2 <= 0)
    with np.errstate(invalid="ignore"):
        return {
            "reach": reach,
            "extent": np.minimum(x2 - x1, y2 - y1),
            "in_picture": ~outside | (reach > FURTHEST_REACH),
        }


def is_sound(boxes: pd.DataFrame) -> np.ndarray:
    """Boxes in pixels count as sound here: they are a fault of the whole file, which dropping rows would hide."""
    shape = measure(boxes)
    return (shape["extent"] > 0) & shape["in_picture"]
