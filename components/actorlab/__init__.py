"""Find each person in a video and say what they are doing.

import actorlab

actorlab.load("models:/action@champion").predict("hall.mp4")
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from actorlab.core.errors import UserError

if TYPE_CHECKING:
    from actorlab.inference.predictor import Predictor

__all__ = ["UserError", "load"]

# Large tensors get huge pages: on a CPU, faulting in small ones slows each layer. torch reads this when it starts.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def load(model: str | Path, trust_code: bool = False) -> Predictor:
    """Load a model from its folder, or from an MLflow URI such as `models:/action@champion`.

    A training's folder in a workspace comes with the detector, rules and thresholds of its registered version.
    A custom backbone is Python code. One from your registry is run; one in a folder only with `trust_code`.
    """
    # Imported here, so that `import actorlab` and `actorlab --help` do not wait for torch and MLflow.
    from actorlab.inference.predictor import Predictor
    from actorlab.pipeline.loading import open_bundle

    with open_bundle(model, trust_code) as folder:
        return Predictor(folder)
