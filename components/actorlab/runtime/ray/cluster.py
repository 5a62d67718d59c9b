"""The Ray cluster: the one that RAY_ADDRESS names, or a private one that lasts as long as it is needed.

A private cluster listens on loopback only and calls no one. A test watches the sockets of a real run.
"""

import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actorlab.core.errors import UserError
from actorlab.runtime.environment import SET_STORAGE_HINT, shared_storage
from actorlab.runtime.ray.internals import private_node

LOOPBACK_COLLECTIVES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
NO_SHARED_DISK = f"The cluster's nodes do not all see this machine's files. {SET_STORAGE_HINT}"


@dataclass
class _Connection:
    """This process's connection to Ray, which ends when it has neither users nor keepers."""

    users: int = 0  # open `ray_cluster` blocks
    keepers: int = 0  # open `keep_cluster` blocks
    is_ours: bool = False  # this module called `ray.init`; in one of Ray's workers it did not
    is_private: bool = False

    def open(self, gpus: bool) -> None:
        address = os.environ.get("RAY_ADDRESS")
        try:
            if not address:
                _start_private_cluster(gpus)
            else:
                _connect(address)
                if shared_storage() is None:
                    _require_shared_disk()
        except BaseException:
            ray.shutdown()
            raise
        self.is_ours, self.is_private = True, not address

    def close_if_unused(self) -> None:
        if self.is_ours and not self.users and not self.keepers:
            self.is_ours = self.is_private = False
            ray.shutdown()


_connection = _Connection()


@contextmanager
def ray_cluster(gpus: bool = False) -> Iterator[bool]:
    """Join or start the cluster, and yield whether it is a private one.

    A private cluster takes the machine's GPUs if `gpus` is set, or if it is going to be kept.
    """
    if not ray.is_initialized():
        _connection.open(gpus or (_connection.keepers > 0 and has_gpus()))
    _connection.users += 1
    try:
        yield _connection.is_private
    finally:
        _connection.users -= 1
        _connection.close_if_unused()


@contextmanager
def keep_cluster() -> Iterator[None]:
    """Keep the cluster that the first `ray_cluster` inside this block starts or joins, until the block ends.

    This starts nothing by itself, and does not change where or how any result is computed.
    """
    _connection.keepers += 1
    try:
        yield
    finally:
        _connection.keepers -= 1
        _connection.close_if_unused()


def has_cluster() -> bool:
    """Say whether a cluster is named or in use, so that even small jobs belong on it.

    One that is only being kept does not count: a job must run where it would run in a command of its own.
    """
    is_only_kept = _connection.is_ours and not _connection.users
    return bool(os.environ.get("RAY_ADDRESS")) or (ray.is_initialized() and not is_only_kept)


def has_gpus() -> bool:
    """Say whether torch can use a GPU here. Ray counts those that the driver lists, usable or not."""
    import torch  # here, as storing videos and queueing metrics do not need it

    return torch.cuda.is_available()


def get_result(reference: ray.ObjectRef) -> Any:
    """Wait for a task's result. A `UserError` is raised without the traceback that Ray wraps it in."""
    try:
        return ray.get(reference)
    except UserError as error:
        raise UserError(str(getattr(error, "cause", error))) from None


def alive_nodes() -> dict[str, dict[str, float]]:
    """Return each live node's resources, such as CPU and GPU, by the node's id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def current_node_id() -> str:
    """Return the id of the node that this process runs on."""
    return ray.get_runtime_context().get_node_id()


def pinned_to_node(node: str | None = None) -> dict[str, Any]:
    """Return the options of a task or actor that takes no core and stays on one node, by default this one."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node or current_node_id(), soft=False)}


def run_on_other_nodes(function: Callable[[], Any]) -> list[Any]:
    """Call a function on every live node but this one, and return the results."""
    others = alive_nodes().keys() - {current_node_id()}
    return ray.get([ray.remote(function).options(**pinned_to_node(node)).remote() for node in others])


def _connect(address: str) -> None:
    fix = "Set it to the head's HOST:6379, on one of the cluster's nodes. From elsewhere, use `ray job submit`."
    if "://" in address:
        raise UserError(f"actorlab cannot run with RAY_ADDRESS={address}. {fix}")
    try:
        if address != "auto":  # Ray would try for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.WARNING)
    except ray.exceptions.AuthenticationError:
        raise UserError(
            "The Ray cluster refuses our token. Put the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token."
        ) from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot join Ray at RAY_ADDRESS={address}: {error}. {fix}") from None


def _require_shared_disk() -> None:
    if len(alive_nodes()) > 1:
        with tempfile.NamedTemporaryFile(dir=Path.cwd(), prefix=".partial-") as probe:
            path = Path(probe.name)
            if not all(run_on_other_nodes(lambda: path.exists())):
                raise UserError(NO_SHARED_DISK)


def _start_private_cluster(gpus: bool) -> None:
    cores = os.cpu_count() or 1
    variables = LOOPBACK_COLLECTIVES | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the workers on loopback
        # Ray Train needs five helper processes, and Ray warns of a leak at four times this number.
        "RAY_worker_maximum_startup_concurrency": str(max(8, cores)),
        # By default Ray ends idle workers while the cores are busy, and their successors import torch again.
        "RAY_num_workers_soft_limit": str(cores),
    }
    with temporary_environment(variables), private_node():
        # Workers' errors reach us as exceptions. Their other output stays in Ray's log files.
        ray.init(
            "local",
            num_gpus=None if gpus else 0,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.WARNING,
        )


@contextmanager
def temporary_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables until this block ends. Those that Ray sets meanwhile are undone too."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
