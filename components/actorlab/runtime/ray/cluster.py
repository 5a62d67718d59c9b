"""The Ray cluster: the one that RAY_ADDRESS names, or a private one for as long as a flow needs it.

A private cluster listens on loopback only and calls no one. Ray has no public switch for either,
so we reach into its internals, and a test watches the sockets of a real run.
"""

import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actorlab.core.errors import UserError
from actorlab.runtime.environment import SET_STORAGE_HINT, shared_storage

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
NO_SHARED_DISK = f"The cluster's nodes do not all see this machine's files. {SET_STORAGE_HINT}"


def has_cluster() -> bool:
    """Whether one is running already."""
    return ray.is_initialized() or bool(os.environ.get("RAY_ADDRESS"))


@contextmanager
def ray_cluster(gpus: bool = False) -> Iterator[bool]:
    """Yields whether the cluster is our private one, which takes the machine's GPUs only if `gpus`."""
    if ray.is_initialized():
        yield False
        return
    address = os.environ.get("RAY_ADDRESS")
    if address:
        _connect(address)
    else:
        _start_private_cluster(gpus)
    try:
        if address and shared_storage() is None:
            _require_shared_disk()
        yield not address
    finally:
        ray.shutdown()


def get_result(reference: ray.ObjectRef) -> Any:
    """A user's mistake in the task comes back without the traceback that Ray wraps it in."""
    try:
        return ray.get(reference)
    except UserError as error:
        raise UserError(str(getattr(error, "cause", error))) from None


def alive_nodes() -> dict[str, dict[str, float]]:
    """What each has, such as CPU and GPU, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def current_node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def pinned_to_node(node: str | None = None) -> dict[str, Any]:
    """Options for a task or actor that takes no core, and stays on one node: by default this one."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node or current_node_id(), soft=False)}


def run_on_other_nodes(question: Callable[[], Any]) -> list[Any]:
    others = alive_nodes().keys() - {current_node_id()}
    return ray.get([ray.remote(question).options(**pinned_to_node(node)).remote() for node in others])


def _connect(address: str) -> None:
    fix = "It takes the head's HOST:6379, on one of the cluster's nodes. From elsewhere, use `ray job submit`."
    if "://" in address:
        raise UserError(f"A flow cannot run with RAY_ADDRESS={address}. {fix}")
    try:
        if address != "auto":  # Ray would try for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.WARNING)
    except ray.exceptions.AuthenticationError:
        raise UserError(
            "The Ray cluster refuses our token. Put its own in RAY_AUTH_TOKEN or ~/.ray/auth_token."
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
    with (
        patch.dict(os.environ, LOOPBACK_ONLY),
        # Each training needs five helper processes, and Ray warns of a leak at four times this number.
        patch.dict(os.environ, RAY_worker_maximum_startup_concurrency=str(max(8, os.cpu_count() or 1))),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, this process asks three clouds' metadata services.
        patch("ray._private.node.Node.start_api_server"),
        # With no autoscaling and no logs to pass on, these two would only slow the start.
        patch("ray._private.node.Node.start_monitor"),
        patch("ray._private.node.Node.start_log_monitor"),
    ):
        # Workers' errors reach us as exceptions; their chatter stays in Ray's log files.
        ray.init(
            "local",
            num_gpus=None if gpus else 0,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.WARNING,
        )
