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


def load(model: str | Path, trust_code: bool = False) -> "Predictor":
    """Load a model from its folder, or from an MLflow URI such as `models:/action@candidate`.

    A custom backbone is Python code. One from your registry is run; one in a folder only with `trust_code`.
    """
    # Imported here, so that `import actorlab` and `actorlab --help` do not wait for torch and MLflow.
    from actorlab.components.action.saved import runs_own_code
    from actorlab.components.inference.predictor import Predictor

    if not str(model).startswith("models:/"):
        if not trust_code and runs_own_code(Path(model)):
            raise UserError(
                f"{model} has a custom backbone. To let its code run, pass --trust-code or trust_code=True."
            )
        return Predictor(Path(model))

    from actorlab.components.platform.registry import downloaded

    with downloaded(str(model)) as bundle:
        return Predictor(bundle)
