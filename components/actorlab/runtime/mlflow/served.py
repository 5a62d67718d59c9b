"""The file that MLflow copies into each registered version, and runs in place of a pickle.

A copy may be run beside any later actorlab, so the name that it imports must never change.
"""

from mlflow.models import set_model

from actorlab.runtime.mlflow.serving import ServedModel

set_model(ServedModel())
