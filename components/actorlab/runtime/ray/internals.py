"""Every use of Ray's private API. Each part says why no public setting will do.

pyproject.toml holds Ray to one minor version because of this file. Before raising it, read the source of each name
that is used here, and run tests/cluster/test_ray_internals.py.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.authentication import authentication_utils
from ray._private.node import Node


@contextmanager
def private_node() -> Iterator[None]:
    """Make the node that `ray.init` starts listen on loopback only, call no one, and run no needless process."""
    replacements = [
        # Ray reads its public switch, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER, at import, before we know whether we will
        # join a cluster. An address such as 127.0.0.1, given to `ray.init`, is swapped for the machine's outer one.
        (ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, this process asks three clouds' metadata services.
        (Node, "start_api_server", _do_nothing),
        # We neither autoscale nor forward logs, and `ray.init` has no option to leave these two processes out.
        (Node, "start_monitor", _do_nothing),
        (Node, "start_log_monitor", _do_nothing),
    ]
    with ExitStack() as undo:
        for owner, name, value in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))  # fails if Ray has renamed it
            setattr(owner, name, value)
        yield


def _do_nothing(*arguments: object, **options: object) -> None:
    pass


def interruptible_trainer(*arguments: Any, **options: Any) -> Any:
    """Make a `TorchTrainer` that leaves Ctrl-C to Python.

    Ray's own handler exits with 0, which DVC would record as a success, and it stays after the cluster has gone.
    `fit` always installs it in the main thread.
    """
    from ray.train.torch import TorchTrainer  # here, as Ray Train is slow to import

    class Trainer(TorchTrainer):
        _register_sigint_handler = _do_nothing

    return Trainer(*arguments, **options)


def file_rendezvous(backend: str, uri: str, timeout_seconds: int) -> Any:
    """Make a `TorchConfig` whose workers find each other through the file at a file:// address.

    `TorchConfig` accepts only `env` and `tcp`, and with either of them torch listens on every interface.
    """
    from ray.train.torch import config

    class FileBackend(config._TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(config._set_torch_distributed_env_vars)
            size, join = len(worker_group), config._setup_torch_process_group
            start = worker_group.execute_single_async
            ray.get([start(rank, join, backend, rank, size, uri, timeout_seconds) for rank in range(size)])

    @dataclass
    class FileConfig(config.TorchConfig):
        @property
        def backend_cls(self) -> type:
            return FileBackend

    return FileConfig(backend, uri, timeout_seconds)


def is_token_auth_enabled() -> bool:
    """Say whether Ray asks for a token. Its default and its settings both decide that, and no public call tells."""
    return authentication_utils.is_token_auth_enabled()
