"""Ray, MLflow and DVC, and the workspace that they share."""

import os

# These libraries decide whether to phone home when they are imported.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("DVC_NO_ANALYTICS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Otherwise a Ray call made after our cluster has stopped would start an ordinary one, open to the network.
os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
