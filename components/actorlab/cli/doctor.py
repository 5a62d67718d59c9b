"""The `doctor` command."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from actorlab.cli.options import Overrides
from actorlab.core.errors import UserError, redact_secrets
from actorlab.pipeline.session import Session
from actorlab.runtime.doctor import check_cluster, check_data, check_mlflow, check_storage, inspect_nodes
from actorlab.runtime.ray.cluster import ray_cluster


def doctor(overrides: Overrides = None) -> None:
    """Check Ray, GPUs, storage, MLflow and disk space. Exits with 2 if anything needs fixing."""
    results = [_passes("Storage", check_storage)]
    if not results[0]:
        raise UserError("The other checks need the storage. Fix it, and run this again.")
    workspace = Session(overrides)
    results += [
        _passes("Data", partial(check_data, workspace)),
        _passes("MLflow", partial(check_mlflow, workspace)),
    ]
    with ExitStack() as connection:

        def check_ray() -> str:
            connection.enter_context(ray_cluster(gpus=torch.cuda.is_available()))
            return check_cluster(workspace)

        results.append(_passes("Ray", check_ray))
        for node in inspect_nodes():
            results += [
                _passes(f"Node {node.name}", node.check_software),
                _passes(f"GPUs of {node.name}", node.check_gpus),
                _passes(f"Disk of {node.name}", partial(node.check_space, workspace)),
            ]
    if faults := results.count(False):
        raise UserError(f"{faults} of {len(results)} checks failed.")
    print("All is ready.")


def _passes(subject: str, check: Callable[[], str]) -> bool:
    try:
        passed, words = True, check()
    except UserError as fault:
        passed, words = False, str(fault)
    print(f"{'ok' if passed else 'FAULT':6}{subject}: {redact_secrets(words)}".replace("\n", "\n      "), flush=True)
    return passed
