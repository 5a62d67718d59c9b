"""The `sync` command."""

from actorlab.pipeline.scaffold import sync_workspace
from actorlab.runtime.layout import current_workspace


def sync() -> None:
    """Bring dvc.yaml and the launchers up to date with params.yaml and the installed actorlab. Stages do this too."""
    sync_workspace(current_workspace())
    print("The workspace's generated files are up to date.")
