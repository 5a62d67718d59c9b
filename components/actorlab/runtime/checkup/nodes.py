"""Checks of the cluster, and of each of its nodes."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ray
import torch
from ray._private.authentication.authentication_utils import is_token_auth_enabled

from actorlab.core.errors import UserError
from actorlab.data.dataset import Dataset
from actorlab.runtime.addresses import storage
from actorlab.runtime.capacity import node_resources
from actorlab.runtime.cluster import ask_other_nodes, living_nodes, this_node
from actorlab.runtime.placement import share_out
from actorlab.runtime.storage.cache import NodeCache
from actorlab.runtime.storage.s3 import S3Place
from actorlab.runtime.versioning import code_version
from actorlab.runtime.workspace import Workspace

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
        share_out(nodes, [member.train])
    _, (share,) = share_out(nodes, [settings.train])
    return f"{len(living_nodes())} of at most {len(nodes)} nodes are up. The action model would train on {share}."


@dataclass(frozen=True)
class Node:
    name: str
    code: str
    storage_fault: str | None
    offered: dict[str, float]  # to Ray
    gpus: list[str]  # that torch can use
    gpus_of_driver: int
    cache_room: float
    scratch_free: int

    @classmethod
    def here(cls, shared: S3Place | None) -> Node:
        fault, connected = None, ray.is_initialized()
        try:
            if shared:
                shared.require_access()
        except UserError as error:
            fault = str(error)
        return cls(
            name=f"{ray.util.get_node_ip_address()} ({this_node()[:6]})" if connected else "this machine",
            code=code_version(),
            storage_fault=fault,
            offered=living_nodes()[this_node()] if connected else {"CPU": 1},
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


def survey() -> list[Node]:
    """Every living node, or this machine alone if there is no cluster to ask."""
    look = partial(Node.here, storage())
    return [look(), *(ask_other_nodes(lambda: look()) if ray.is_initialized() else ())]


def _store_bytes(dataset: Dataset, short_side: int | None) -> float:
    """An estimate, as it counts each video only up to its last label."""
    videos = dataset.videos.set_index("video")
    seconds = dataset.keyframes.groupby("video").seconds.max() - videos.start.fillna(0)
    shrink = (short_side / videos[["width", "height"]].min(axis=1)).clip(upper=1) if short_side else 1
    return float((videos.width * videos.height * shrink**2 * (1 + seconds * USUAL_FPS)).sum() * STORED_BYTES_PER_PIXEL)
