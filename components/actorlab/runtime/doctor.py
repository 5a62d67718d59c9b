"""Checks of the storage, the data and MLflow."""

import os
import re
import shutil
import tempfile
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import ray
import requests
import torch
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from ray._private.authentication.authentication_utils import is_token_auth_enabled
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

IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
KEYS = re.compile(r"^\s*(secret_access_key|session_token|sse_customer_key|password)\s*=", re.MULTILINE)


def check_storage() -> str:
    if (shared := shared_storage()) is None:
        return "the workspace's own disk, as ACTORLAB_STORAGE is not set."
    probe = shared / "scratch" / uuid.uuid4().hex
    with staged_write(probe) as draft:
        draft.write_text("probe")
    try:
        with fresh_copy(probe):
            locks = supports_conditional_writes(probe)
    finally:
        remove_tree(probe)
    if not locks:
        raise UserError(f"{shared} ignores If-None-Match, so two copies of a job could start at once. Upgrade it.")
    return f"{shared} lists, writes, reads and deletes."


def check_data(workspace: Workspace) -> str:
    if key := KEYS.search((workspace.root / ".dvc/config").read_text()):
        raise UserError(
            f".dvc/config holds a {key[1]}, and goes into git and every job. Remove it with "
            f"`dvc remote modify --unset NAME {key[1]}`, change that secret, and use AWS's variables or a profile."
        )
    version = workspace.data_version
    if workspace.storage is None:
        return f"{len(version.files):,} files."
    if (remote := DvcRemote.from_workspace(workspace.root)) is None:
        raise UserError(NO_REMOTE)
    remote.require_access()
    if not remote.file(version.hash).exists():
        raise UserError(f"This version of data/ is not in {remote}. Run `dvc add data` and `dvc push`.")
    return f"{len(version.files):,} files, pushed to {remote}."


def check_mlflow(workspace: Workspace) -> str:
    try:
        with patch.dict(os.environ, IMPATIENT), connected(workspace.root) as client:
            if experiment := client.get_experiment_by_name(experiment_name()):
                get_artifact_repository(experiment.artifact_location).list_artifacts()
            client.search_registered_models(max_results=1)
    except (UserError, requests.RequestException, SQLAlchemyError, OSError) as error:
        raise UserError(
            f"{error}\nCheck that MLFLOW_TRACKING_URI names a running server, and that it can reach its artefacts."
        ) from None
    return f"{tracking_uri(workspace.root)} answers."


# JOINED: Checks of the cluster, and of each of its nodes.

GB = 1e9
STORED_BYTES_PER_PIXEL, USUAL_FPS = 0.048, 30  # as for PETS 2009, at the default quantizer
LEAST_SCRATCH = 2 * GB  # for a checkpoint or a video on its way, and Ray's logs


def check_cluster(workspace: Workspace) -> str:
    if "RAY_ADDRESS" in os.environ and not is_token_auth_enabled():
        raise UserError(
            "The cluster runs anyone's code, as it asks for no token. "
            "Run `ray get-auth-token --generate`, and start every node with that token and RAY_AUTH_MODE=token."
        )
    nodes, settings = node_resources(), workspace.settings
    for member in settings.detector.members.values():
        allocate_trainings(nodes, [member.train])
    _, (share,) = allocate_trainings(nodes, [settings.train])
    return f"{len(alive_nodes())} of at most {len(nodes)} nodes are up. The action model would train on {share}."


@dataclass(frozen=True)
class NodeReport:
    name: str
    code: str
    storage_fault: str | None
    offered: dict[str, float]  # to Ray
    gpus: list[str]  # that torch can use
    gpus_of_driver: int
    cache_room: float
    scratch_free: int

    @classmethod
    def here(cls, shared: S3Path | None) -> NodeReport:
        fault, connected = None, ray.is_initialized()
        try:
            if shared:
                shared.require_access()
        except UserError as error:
            fault = str(error)
        return cls(
            name=f"{ray.util.get_node_ip_address()} ({current_node_id()[:6]})" if connected else "this machine",
            code=code_version(),
            storage_fault=fault,
            offered=alive_nodes()[current_node_id()] if connected else {"CPU": 1},
            gpus=[torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count() * torch.cuda.is_available())],
            gpus_of_driver=len(list(Path("/dev").glob("nvidia[0-9]*"))),
            cache_room=NodeCache.here().room() if shared else 0,
            scratch_free=shutil.disk_usage(tempfile.gettempdir()).free,
        )

    def check_software(self) -> str:
        if self.code != code_version():
            raise UserError(f"It has actorlab {self.code}, and this machine {code_version()}. Install one on all.")
        if self.storage_fault:
            raise UserError(self.storage_fault)
        return f"actorlab {self.code}, with {self.offered.get('CPU', 0):g} cores."

    def check_gpus(self) -> str:
        if (listed := max(self.offered.get("GPU", 0), self.gpus_of_driver)) and not self.gpus:
            raise UserError(
                f"It has {listed:g}, and torch {torch.__version__} can use none. Check CUDA_VISIBLE_DEVICES, "
                "and that `nvidia-smi` shows a driver for this torch's version of CUDA."
            )
        return ", ".join(self.gpus) or "none."

    def check_space(self, workspace: Workspace) -> str:
        if self.scratch_free < LEAST_SCRATCH:
            raise UserError(f"Its temporary folder has {self.scratch_free / GB:.1f} GB free. Free some, or set TMPDIR.")
        store = _store_bytes(Dataset.load(workspace.dataset_folder), workspace.settings.store.max_short_side)
        room: float
        if isinstance(workspace.store, Path):
            stored = sum(file.stat().st_size for file in workspace.store.glob("*.mp4"))
            room, fix = shutil.disk_usage(workspace.root).free + stored, "Free some of the workspace's disk"
        else:
            room, fix = self.cache_room, "Raise ACTORLAB_CACHE_GB, put ACTORLAB_CACHE on a larger disk"
        found = f"{room / GB:.3g} GB for a clip store of about {store / GB:.3g} GB"
        if room < store and self.offered.get("CPU"):
            raise UserError(f"It has only {found}. {fix}, or lower store.max_short_side.")
        return f"{found}."


def inspect_nodes() -> list[NodeReport]:
    """Every living node, or this machine alone if there is no cluster to ask."""
    look = partial(NodeReport.here, shared_storage())
    return [look(), *(run_on_other_nodes(lambda: look()) if ray.is_initialized() else ())]


def _store_bytes(dataset: Dataset, short_side: int | None) -> float:
    """An estimate, as it counts each video only up to its last label."""
    videos = dataset.videos.set_index("video")
    seconds = dataset.keyframes.groupby("video").seconds.max() - videos.start.fillna(0)
    shrink = (short_side / videos[["width", "height"]].min(axis=1)).clip(upper=1) if short_side else 1
    return float((videos.width * videos.height * shrink**2 * (1 + seconds * USUAL_FPS)).sum() * STORED_BYTES_PER_PIXEL)
