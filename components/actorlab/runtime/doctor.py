"""The checks of `actorlab doctor`: the storage, the data, MLflow, the Ray cluster and each of its nodes.

Each check returns a sentence about what it found, or raises a `UserError` that gives the fault and its fix.
"""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ray
import requests
import torch
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from sqlalchemy.exc import SQLAlchemyError

from actorlab.core.errors import UserError
from actorlab.core.paths import fresh_copy, remove_tree, staged_write
from actorlab.data.dataset import Dataset
from actorlab.runtime.dvc.remote import NO_REMOTE, DvcRemote
from actorlab.runtime.environment import shared_storage
from actorlab.runtime.layout import code_version
from actorlab.runtime.mlflow.store import connected, tracking_uri
from actorlab.runtime.mlflow.tracking import experiment_name
from actorlab.runtime.ray.cluster import alive_nodes, current_node_id, run_on_other_nodes
from actorlab.runtime.ray.resources import allocate_trainings, node_resources
from actorlab.runtime.storage.cache import NodeCache
from actorlab.runtime.storage.lease import supports_conditional_writes
from actorlab.runtime.storage.s3 import S3Path
from actorlab.runtime.workspace import Workspace

MLFLOW_FAIL_FAST = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
SECRET_OPTION = re.compile(r"^\s*(secret_access_key|session_token|sse_customer_key|password)\s*=", re.MULTILINE)
GB = 1e9
STORED_BYTES_PER_PIXEL, USUAL_FPS = 0.048, 30  # as for PETS 2009, at the default quantizer
MIN_SCRATCH_BYTES = 2 * GB  # for a checkpoint or a video in transit, and Ray's logs


def check_storage() -> str:
    """Check that the shared storage can be listed, written, read and deleted from, and has conditional writes."""
    if (storage := shared_storage()) is None:
        return "The workspace's own disk is used, because ACTORLAB_STORAGE is not set."
    probe = storage / "scratch" / uuid.uuid4().hex
    with staged_write(probe) as draft:
        draft.write_text("probe")
    try:
        with fresh_copy(probe):
            can_lock = supports_conditional_writes(probe)
    finally:
        remove_tree(probe)
    if not can_lock:
        raise UserError(
            f"{storage} ignores If-None-Match, so two copies of a job could start at once. "
            "Upgrade the S3 service to a version that supports conditional writes."
        )
    return f"Objects in {storage} can be listed, written, read and deleted."


def check_data(workspace: Workspace) -> str:
    """Check that DVC's configuration holds no secret, and that the data is pushed if other nodes need it."""
    if secret := SECRET_OPTION.search((workspace.root / ".dvc/config").read_text()):
        raise UserError(
            f".dvc/config holds a {secret[1]}, and goes into git and every job. Remove it with "
            f"`dvc remote modify --unset NAME {secret[1]}`, change that secret, and use AWS's variables or a profile."
        )
    version = workspace.data_version
    if workspace.storage is None:
        return f"data/ has {len(version.files):,} files."
    if (remote := DvcRemote.from_workspace(workspace.root)) is None:
        raise UserError(NO_REMOTE)
    remote.require_access()
    if not remote.has(version.hash):
        raise UserError(f"This version of data/ is not in {remote}. Run `dvc add data` and `dvc push`.")
    return f"data/ has {len(version.files):,} files, which have been pushed to {remote}."


def check_mlflow(workspace: Workspace) -> str:
    """Check that MLflow's runs, artefacts and model registry can be read."""
    try:
        with _mlflow_failing_fast(), connected(workspace.root) as client:
            if experiment := client.get_experiment_by_name(experiment_name()):
                get_artifact_repository(experiment.artifact_location).list_artifacts()
            client.search_registered_models(max_results=1)
    except (UserError, requests.RequestException, SQLAlchemyError, OSError) as error:
        raise UserError(
            f"{error}\nCheck that MLFLOW_TRACKING_URI names a running server, and that it can reach its artefacts."
        ) from None
    return f"{tracking_uri(workspace.root)} answers."


def check_cluster(workspace: Workspace) -> str:
    """Check that the Ray cluster asks for a token, and is large enough for each training."""
    if "RAY_ADDRESS" in os.environ and os.environ.get("RAY_AUTH_MODE", "token").lower() != "token":
        raise UserError(
            "The cluster asks for no token, so anyone who reaches it can run code on it. "
            "Run `ray get-auth-token --generate`, and start every node with that token and RAY_AUTH_MODE=token."
        )
    nodes, settings = node_resources(), workspace.settings
    for member in settings.detector.members.values():
        allocate_trainings(nodes, [member.train])
    _, (resources,) = allocate_trainings(nodes, [settings.train])
    return f"{len(alive_nodes())} of at most {len(nodes)} nodes are up. The action model would train on {resources}."


def inspect_nodes() -> list[NodeReport]:
    """Return a report from every live node, or from this machine alone if there is no cluster."""
    storage = shared_storage()

    def inspect() -> NodeReport:
        return NodeReport.collect(storage)

    return [inspect(), *(run_on_other_nodes(inspect) if ray.is_initialized() else ())]


@dataclass(frozen=True)
class NodeReport:
    """What one node says about itself. It is collected on that node, and checked in the driver."""

    name: str
    code_version: str
    storage_error: str | None
    ray_resources: dict[str, float]
    usable_gpus: list[str]  # the names of those that torch can use
    driver_gpu_count: int  # by NVIDIA's device files
    cache_capacity: float  # in bytes
    scratch_free: int  # in bytes

    @classmethod
    def collect(cls, storage: S3Path | None) -> NodeReport:
        """Return the report of the node on which this runs."""
        storage_error, in_cluster = None, ray.is_initialized()
        try:
            if storage:
                storage.require_access()
        except UserError as error:
            storage_error = str(error)
        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return cls(
            name=f"{ray.util.get_node_ip_address()} ({current_node_id()[:6]})" if in_cluster else "this machine",
            code_version=code_version(),
            storage_error=storage_error,
            ray_resources=alive_nodes()[current_node_id()] if in_cluster else {"CPU": 1},
            usable_gpus=[torch.cuda.get_device_name(index) for index in range(gpu_count)],
            driver_gpu_count=len(list(Path("/dev").glob("nvidia[0-9]*"))),
            cache_capacity=NodeCache.from_environment().capacity() if storage else 0,
            scratch_free=shutil.disk_usage(tempfile.gettempdir()).free,
        )

    def check_software(self) -> str:
        """Check that the node has the driver's version of actorlab, and can reach the storage."""
        if self.code_version != code_version():
            raise UserError(
                f"It has actorlab {self.code_version}, but this machine has {code_version()}. "
                "Install the same version on every node."
            )
        if self.storage_error:
            raise UserError(self.storage_error)
        return f"It has actorlab {self.code_version} and {self.ray_resources.get('CPU', 0):g} cores."

    def check_gpus(self) -> str:
        """Check that torch can use a GPU, if the node has any."""
        if (count := max(self.ray_resources.get("GPU", 0), self.driver_gpu_count)) and not self.usable_gpus:
            raise UserError(
                f"It has {count:g}, but torch {torch.__version__} can use none of them. Check CUDA_VISIBLE_DEVICES, "
                "and that `nvidia-smi` shows a driver for this torch's version of CUDA."
            )
        return f"It has {', '.join(self.usable_gpus) or 'none'}."

    def check_space(self, workspace: Workspace) -> str:
        """Check that the node has room for temporary files, and for the whole clip store."""
        if self.scratch_free < MIN_SCRATCH_BYTES:
            raise UserError(
                f"Its temporary folder has only {self.scratch_free / GB:.1f} GB free. Free some space, or set TMPDIR."
            )
        needed = _estimate_store_bytes(Dataset.load(workspace.dataset_folder), workspace.settings.store.max_short_side)
        room: float
        if isinstance(workspace.store, Path):
            stored = sum(file.stat().st_size for file in workspace.store.glob("*.mp4"))
            room, fix = shutil.disk_usage(workspace.root).free + stored, "Free some of the workspace's disk"
        else:
            room, fix = self.cache_capacity, "Raise ACTORLAB_CACHE_GB, put ACTORLAB_CACHE on a larger disk"
        found = f"{room / GB:.3g} GB for a clip store of about {needed / GB:.3g} GB"
        if room < needed and self.ray_resources.get("CPU"):
            raise UserError(f"It has only {found}. {fix}, or lower store.max_short_side.")
        return f"It has {found}."


def _estimate_store_bytes(dataset: Dataset, short_side: int | None) -> float:
    """Estimate the clip store's size, counting each video only up to its last label."""
    videos = dataset.videos.set_index("video")
    seconds = dataset.keyframes.groupby("video").seconds.max() - videos.start.fillna(0)
    scale = (short_side / videos[["width", "height"]].min(axis=1)).clip(upper=1) if short_side else 1
    return float((videos.width * videos.height * scale**2 * (1 + seconds * USUAL_FPS)).sum() * STORED_BYTES_PER_PIXEL)


@contextmanager
def _mlflow_failing_fast() -> Iterator[None]:
    """MLflow's client retries for minutes, and takes other limits only from the environment."""
    before = {name: os.environ[name] for name in MLFLOW_FAIL_FAST if name in os.environ}
    os.environ.update(MLFLOW_FAIL_FAST)
    try:
        yield
    finally:
        for name in MLFLOW_FAIL_FAST:
            del os.environ[name]
        os.environ.update(before)
