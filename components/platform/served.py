"""The file that MLflow runs to load a registered model, in place of a pickle."""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from actorlab.components.inference.predictor import Predictor


class ServedModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        self._predictor = Predictor(Path(context.artifacts["bundle"]))

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Each row's `video` holds a file's bytes, never its path. In the answer, `video` is that row's number."""
        answers = []
        with tempfile.TemporaryDirectory() as scratch:
            for number, content in enumerate(model_input["video"]):
                path = Path(scratch, str(number))
                path.write_bytes(content)
                answers.append(self._predictor.predict(path))
        return pd.concat(answers, ignore_index=True)


set_model(ServedModel())
