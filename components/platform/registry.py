"""The model registry: a version holds an action model, its detectors, or both, and the code to run them."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import requires
from pathlib import Path

import mlflow
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

import actorlab
from actorlab.components.action.card import ModelCard
from actorlab.components.action.saved import copy_model, model_hash
from actorlab.components.atomic import replacing
from actorlab.components.errors import UserError
from actorlab.components.platform.mlflow_store import connected
from actorlab.components.platform.tracking import MODEL_HASH, tracked, training_run
from actorlab.components.platform.versioning import find_workspace
from actorlab.components.platform.workspace import Workspace

ALIAS = "candidate"
BUNDLE = "bundle"


def register_once(workspace: Workspace, name: str, identity: dict[str, str], make: Callable[[Path], None]) -> str:
    """The version with these tags, which becomes the candidate. If there is none, `make` writes its bundle."""
    with connected(workspace.root) as client:
        conditions = [f"name = '{name}'", *(f"tags.`{key}` = '{value}'" for key, value in identity.items())]
        version = next((str(found.version) for found in client.search_model_versions(" and ".join(conditions))), None)
        if version is None:
            trained = training_run(client, identity[MODEL_HASH])
            lineage = {"actorlab.training_run": trained.info.run_id} if trained else {}
            with tracked(workspace, "register"), tempfile.TemporaryDirectory() as scratch:
                make(Path(scratch, BUNDLE))
                version = _add_version(name, Path(scratch, BUNDLE), identity | lineage)
        client.set_registered_model_alias(name, ALIAS, version)
    return version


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
        code_paths=[str(Path(actorlab.__file__).parent)],
        pip_requirements=[needed for needed in requires("actorlab") or [] if "extra ==" not in needed],
        signature=ModelSignature(Schema([ColSpec("binary", "video")]), params=options),
    )
    return str(mlflow.register_model(logged.model_uri, name, tags=tags).version)


@contextmanager
def downloaded(uri: str) -> Iterator[Path]:
    """The bundle of a model such as `models:/action@candidate`."""
    root = find_workspace(Path.cwd())
    if root is None and not mlflow.is_tracking_uri_set():
        raise UserError(f"To load {uri}, go to its workspace or set MLFLOW_TRACKING_URI.")
    beside = Path.cwd() if "RAY_ADDRESS" in os.environ else None  # nodes that share a disk do not share /tmp
    with connected(root or Path.cwd()), tempfile.TemporaryDirectory(dir=beside, prefix=".partial-") as scratch:
        yield Path(mlflow.artifacts.download_artifacts(uri, dst_path=scratch), "artifacts", BUNDLE)


@cache
def local_copy(uri: str, folder: Path) -> Path:
    """A registered action model, kept under `folder`. An alias is looked up once in a process, so it cannot move."""
    with downloaded(uri) as bundle:
        ModelCard.load(bundle)
        with replacing(copy := folder / model_hash(bundle)) as draft:
            copy_model(bundle, draft)
    return copy
