"""Which MLflow store to talk to."""

import logging
import os
from pathlib import Path

import mlflow
from mlflow import MlflowClient


def tracking_uri(root: Path) -> str:
    """By default, the file that `mlflow run` and `mlflow ui` use when started in the workspace."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{root / 'mlflow.db'}"


def connect(root: Path) -> MlflowClient:
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    mlflow.set_tracking_uri(tracking_uri(root))
    return MlflowClient()
