"""Find each person in a video and say what they are doing.

import actorlab

actorlab.load("models:/action@champion").predict("hall.mp4")
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING

from actorlab.core.errors import UserError

if TYPE_CHECKING:
    from actorlab.inference.predictor import Predictor

__all__ = ["UserError", "load"]

# Large tensors get huge pages: on a CPU, faulting in small ones slows each layer. torch reads this when it starts.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


class _Version1CodeFinder:
    """Lets `mlflow.pyfunc.load_model` run a version that release 0.1.0 registered, beside this release.

    Such a version carries its own code, as `actorlab.components`. MLflow puts that on `sys.path`, but once this package
    is imported, Python looks for its submodules only here.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        backbones = "actorlab.components.action.backbones"
        if name == "actorlab.components":
            return PathFinder.find_spec(name, [f"{folder}/actorlab" for folder in sys.path])
        if name.startswith(f"{backbones}.") and name != f"{backbones}.contract":
            # A custom backbone will subclass this release's `Backbone`, which has the same contract.
            vars(import_module(f"{backbones}.contract"))["Backbone"] = import_module("actorlab.backbone").Backbone
        return None


sys.meta_path.insert(0, _Version1CodeFinder())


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
