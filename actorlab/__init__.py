"""Find each person in a video and say what they are doing.

import actorlab

actorlab.load("models:/action@candidate").predict("hall.mp4")
"""

from pathlib import Path
from typing import TYPE_CHECKING

from actorlab.components.errors import UserError

if TYPE_CHECKING:
    from actorlab.components.inference.predictor import Predictor

__all__ = ["UserError", "load"]


def load(model: str | Path) -> "Predictor":
    """Load a model from its folder, or from an MLflow URI such as `models:/action@candidate`."""
    # Imported here, so that `import actorlab` and `actorlab --help` do not wait for torch and MLflow.
    from actorlab.components.inference.predictor import Predictor

    if not str(model).startswith("models:/"):
        return Predictor(Path(model))

    from actorlab.components.platform.registry import downloaded

    with downloaded(str(model)) as bundle:
        return Predictor(bundle)
