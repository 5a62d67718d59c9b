"""A registered version as an MLflow `pyfunc` model, with the limits that a server puts on each request."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError
from actorlab.inference.predictions import KeyframePrediction, predictions_table
from actorlab.inference.predictor import Predictor
from actorlab.video.media import FrameTooLarge, Media, UnreadableVideo
from actorlab.video.probe import estimate_size

# A small file can hold a huge picture or claim to last for years, so bytes alone would bound nothing.
LIMITS = {"ACTORLAB_MAX_MEGABYTES": 100, "ACTORLAB_MAX_MEGAPIXELS": 9, "ACTORLAB_MAX_KEYFRAMES": 3600}


class ServedModel(PythonModel):
    """Takes a table of videos, and returns their predictions or segments."""

    def load_context(self, context: PythonModelContext) -> None:
        """Load the bundle, and read the limits from the environment."""
        self._predictor = Predictor(Path(context.artifacts["bundle"]))
        self._limits = {name: float(os.environ.get(name, default)) for name, default in LIMITS.items()}

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Predict on each row's `video`, a file's bytes and never its path. In the result it is the row's number."""
        try:
            return self._predict_all(list(model_input["video"]), **params)
        except FrameTooLarge as error:
            message = self._refusal("ACTORLAB_MAX_MEGAPIXELS", error.pixels / 1e6)
        except UnreadableVideo as error:
            message = f"Cannot read a video: {error.reason}."
        except UserError as error:
            message = str(error)
        raise MlflowException.invalid_parameter_value(message)

    def _predict_all(self, videos: list[bytes], interval: float, output: str, name: str) -> pd.DataFrame:
        if not videos or not all(isinstance(video, bytes | bytearray) for video in videos):
            raise UserError("The column `video` must hold the bytes of video files. No path or address is opened.")
        if output not in ("predictions", "segments"):
            raise UserError("`output` is either predictions or segments.")
        self._require("ACTORLAB_MAX_MEGABYTES", sum(map(len, videos)) / 1e6)
        tables, keyframes = [], 0

        def counted(predictions: Iterator[KeyframePrediction]) -> Iterator[KeyframePrediction]:
            nonlocal keyframes
            for prediction in predictions:
                self._require("ACTORLAB_MAX_KEYFRAMES", keyframes := keyframes + 1)
                yield prediction

        for number, content in enumerate(videos):
            with scratch_folder() as scratch:
                (path := scratch / "video").write_bytes(content)
                media = Media(path, max_pixels=self._limits["ACTORLAB_MAX_MEGAPIXELS"] * 1e6)
                pixels, seconds = estimate_size(media)  # so that most refusals are quick
                self._require("ACTORLAB_MAX_MEGAPIXELS", pixels / 1e6)
                self._require("ACTORLAB_MAX_KEYFRAMES", keyframes + seconds // max(interval, 0.01))
                predictions = counted(self._predictor.stream(media, interval, name=name or "video"))
                if output == "segments":
                    tables.append(self._predictor.as_segments(str(number), predictions))
                else:
                    tables.append(predictions_table(str(number), predictions, self._predictor.classes))
        return pd.concat(tables, ignore_index=True)

    def _require(self, limit: str, found: float) -> None:
        if found > self._limits[limit]:
            raise UserError(self._refusal(limit, found))

    def _refusal(self, limit: str, found: float) -> str:
        unit = limit.rpartition("_")[2].lower()
        return f"This request has {found:g} {unit}, and the server's {limit} is {self._limits[limit]:g}."
