#!/usr/bin/env python3
"""MLflow's pages for this workspace."""

import os
import sys
from pathlib import Path

from actorlab.cli.launch import launch
from actorlab.core.errors import UserError
from actorlab.runtime.layout import find_workspace
from actorlab.runtime.mlflow.store import follow_move, tracking_uri


def ui(port: int = 5000) -> None:
    """Serve this workspace's runs and models, to this machine only."""
    root = find_workspace(Path.cwd())
    if root is None:
        raise UserError(f"{Path.cwd()} is not in a workspace.")
    uri = tracking_uri(root)
    if uri.startswith(("http:", "https:")):
        print("The runs are on the server that MLFLOW_TRACKING_URI names. Open that address in a browser.")
        return
    follow_move(uri)
    # Without this, a new browser gets the pages for language models.
    print(f"Starting MLflow at http://127.0.0.1:{port}/#/experiments?workflowType=machine_learning", flush=True)
    os.chdir(root)
    # MLflow's gateway and background jobs are for language models. Each kind of job would start a further process.
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    os.environ.setdefault("MLFLOW_ENABLE_AI_GATEWAY", "false")
    options = ["--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *options])


if __name__ == "__main__":
    launch(ui)
