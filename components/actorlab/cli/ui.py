"""The `ui` command."""

import os
import sys

from actorlab.runtime.layout import current_workspace
from actorlab.runtime.mlflow.store import follow_move, tracking_uri


def ui(port: int = 5000) -> None:
    """Serve this workspace's runs and models, to this machine only."""
    root = current_workspace()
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
