"""The Ray cluster: the one that RAY_ADDRESS names, or a private one for as long as a flow needs it.

A private cluster listens on loopback only and calls no one. Ray has no public switch for either,
so we reach into its internals, and a test watches the sockets of a real run.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import ray

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@contextmanager
def ray_cluster(gpus: bool = False) -> Iterator[bool]:
    """Yields whether the cluster is our private one, which takes the machine's GPUs only if `gpus`."""
    if ray.is_initialized():
        yield False
        return
    address = os.environ.get("RAY_ADDRESS")
    if address:
        ray.init(address, logging_level=logging.WARNING)
    else:
        _start_private_cluster(gpus)
    try:
        yield not address
    finally:
        ray.shutdown()


def node_resources() -> list[dict[str, float]]:
    """What each living node has, such as CPU and GPU."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _start_private_cluster(gpus: bool) -> None:
    with (
        patch.dict(os.environ, LOOPBACK_ONLY),
        # Each training needs five helper processes, and Ray warns of a leak at four times this number.
        patch.dict(os.environ, RAY_worker_maximum_startup_concurrency=str(max(8, os.cpu_count() or 1))),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, this process asks three clouds' metadata services.
        patch("ray._private.node.Node.start_api_server"),
    ):
        # Workers' errors reach us as exceptions; their chatter stays in Ray's log files.
        ray.init(
            "local",
            num_gpus=None if gpus else 0,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.WARNING,
        )
