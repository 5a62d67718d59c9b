"""The `sync` command."""

from actorlab.config.settings import load_settings
from actorlab.pipeline.scaffold import sync_workspace
from actorlab.runtime.layout import current_workspace


def sync() -> None:
    """Bring dvc.yaml and the launchers up to date with params.yaml and the installed actorlab. Stages do this too."""
    root = current_workspace()
    sync_workspace(root)
    load_settings(root / "params.yaml")  # with a mistake in it, the files that it names are not known
    print("The workspace's generated files are up to date.")
