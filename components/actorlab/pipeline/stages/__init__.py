"""The pipeline's stages. Each module declares one, as `STAGE`, and imports no other."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from actorlab.pipeline.stage import Stage

# In the order in which they run, each with its line in `actorlab --help`.
STAGES = {
    "prepare": "Check and split the dataset, and fill the clip store.",
    "train-detector": "Train the members of the detector ensemble.",
    "propose": "Fuse the detectors' boxes, and score them.",
    "bank": "Train the first-stage model, and write the long-term feature bank.",
    "train-action": "Train the action model.",
    "evaluate": "Compute frame-mAP, and write the report.",
    "register": "Add the model and its detector to the registry.",
}


def get_stage(name: str) -> Stage:
    """Return a stage's declaration. Its module is imported only now, so that `--help` does not wait for torch."""
    return import_module(f"{__name__}.{name.replace('-', '_')}").STAGE
