"""The model registry: a version holds an action model, its detectors, or both, and the code to run them."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.metadata import requires
from pathlib import Path

import mlflow
from mlflow import MlflowClient
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from actorlab.core.atomic import atomic_write, scratch_folder
from actorlab.core.errors import UserError
from actorlab.models.action.card import ModelCard
from actorlab.models.action.model import copy_model, model_hash
from actorlab.runtime.layout import CACHE, PACKAGE, find_workspace, locked
from actorlab.runtime.mlflow.store import connected, connected_to_read, database_of, tracking_uri
from actorlab.runtime.mlflow.tracking import MODEL_HASH, tracked, training_run
from actorlab.runtime.workspace import Workspace

ALIAS = "candidate"
BUNDLE = "bundle"


def register_once(
    workspace: Workspace,
    name: str,
    identity: dict[str, str],
    make: Callable[[Path], None],
    tags: Mapping[str, str] | None = None,
) -> str:
    """Make the version with the tags `identity` the candidate, and return its number.

    If there is no such version, `make` writes its bundle, and it gets the further `tags`.
    """
    with connected(workspace.root) as client, locked(workspace.root, "register"):
        version = _first_version(client, name, identity)
        if version is None:
            trained = training_run(client, identity[MODEL_HASH])
            lineage = {"actorlab.training_run": trained.info.run_id} if trained else {}
            with tracked(workspace, "register"), scratch_folder() as scratch:
                make(scratch / BUNDLE)
                added = _add_version(name, scratch / BUNDLE, {**identity, **lineage, **(tags or {})})
            # Another workspace that shares the store does not share the lock. Both keep the earlier version.
            if (version := _first_version(client, name, identity) or added) != added:
                client.delete_model_version(name, added)
        client.set_registered_model_alias(name, ALIAS, version)
    return version


def is_registered(root: Path, name: str, weights_hash: str) -> bool:
    """Tell whether the registry of the workspace `root` has a version of `name` with these weights."""
    with connected(root) as client:
        return _first_version(client, name, {MODEL_HASH: weights_hash}) is not None


def _first_version(client: MlflowClient, name: str, tags: dict[str, str]) -> str | None:
    conditions = [f"name = '{name}'", *(f"tags.`{key}` = '{value}'" for key, value in tags.items())]
    versions = client.search_model_versions(" and ".join(conditions))
    return min((str(found.version) for found in versions), key=int, default=None)


def version_of(model: Path, root: Path) -> str | None:
    """The URI of the version in the registry of the workspace `root` that holds this action model, if one does.

    Of several, it is the one that `register` named last: a candidate, or else the newest.
    """
    if (database := database_of(tracking_uri(root))) and not database.exists():
        return None
    with connected_to_read(root) as client:
        versions = client.search_model_versions(f"tags.`{MODEL_HASH}` = '{model_hash(model)}'")
        names = {one.name for one in versions}
        candidates = {name: str(client.get_registered_model(name).aliases.get(ALIAS)) for name in names}
    last = max(
        versions, key=lambda one: (candidates[one.name] == str(one.version), one.creation_timestamp), default=None
    )
    return f"models:/{last.name}/{last.version}" if last else None


def _add_version(name: str, bundle: Path, tags: dict[str, str]) -> str:
    """Log the bundle under the active run, and register it."""
    warnings.filterwarnings("ignore", ".*An input example was not provided")  # it would have to be a whole video
    options = ParamSchema(
        [
            ParamSpec("interval", "double", 1.0),
            ParamSpec("output", "string", "predictions"),
            ParamSpec("name", "string", ""),
        ]
    )
    logged = mlflow.pyfunc.log_model(
        name=name.replace(".", "_"),
        python_model=str(Path(__file__).with_name("served.py")),
        artifacts={BUNDLE: str(bundle)},
        code_paths=[str(PACKAGE)],
        pip_requirements=[needed for needed in requires("actorlab") or [] if "extra ==" not in needed],
        signature=ModelSignature(Schema([ColSpec("binary", "video")]), params=options),
    )
    return str(mlflow.register_model(logged.model_uri, name, tags=tags).version)


@contextmanager
def downloaded(uri: str, root: Path | None = None) -> Iterator[Path]:
    """The bundle of a model such as `models:/action@candidate`, by default from the current workspace's registry."""
    root = root or find_workspace(Path.cwd())
    if root is None and not mlflow.is_tracking_uri_set():
        raise UserError(f"To load {uri}, go to its workspace or set MLFLOW_TRACKING_URI.")
    with bundle_scratch() as scratch:
        with connected_to_read(root or Path.cwd()):
            bundle = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(scratch)), "artifacts", BUNDLE)
        yield bundle


def bundle_scratch() -> AbstractContextManager[Path]:
    """A temporary folder for a bundle that workers will read. Nodes that share a disk do not share /tmp."""
    return scratch_folder(Path.cwd() if "RAY_ADDRESS" in os.environ else None)


@cache
def local_copy(uri: str, root: Path) -> Path:
    """Copy a registered action model into a workspace's cache. An alias is looked up once in a process."""
    with downloaded(uri, root) as bundle:
        ModelCard.load(bundle)
        with atomic_write(copy := root / CACHE / "registered" / model_hash(bundle)) as draft:
            copy_model(bundle, draft)
    return copy
