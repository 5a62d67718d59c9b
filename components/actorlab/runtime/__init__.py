"""Ray, MLflow, DVC and S3, and the workspace that they share."""

import os

from actorlab.core.garbage import reduce_gc_overhead

if "RAY_RAYLET_PID" in os.environ:  # one of Ray's workers
    reduce_gc_overhead()

# These libraries decide whether to phone home when they are imported.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("DVC_NO_ANALYTICS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Ray Train polls its workers every 2 s by default, and waits that long between its own steps.
os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
# Otherwise a Ray call made after our cluster has stopped would start an ordinary one, open to the network.
os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
