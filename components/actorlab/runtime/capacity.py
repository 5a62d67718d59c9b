"""What the cluster can give, now or once its autoscaler has grown it."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from actorlab.core.errors import UserError
from actorlab.runtime.addresses import number_from
from actorlab.runtime.cluster import living_nodes
from actorlab.runtime.placement import Share, fits
from actorlab.runtime.watchdog import watchdog

WAIT, AUTOSCALE = "ACTORLAB_WAIT_MINUTES", "ACTORLAB_AUTOSCALE"
AUTOSCALE_EXAMPLE = "nodes=8,gpus=1,cores=10"
LOOK_SECONDS = 2

log = logging.getLogger(__name__)


def node_resources() -> list[dict[str, float]]:
    """What each node has, such as CPU and GPU, with the cluster at its largest."""
    nodes = autoscaled_nodes() or list(living_nodes().values())
    if not any(node.get("CPU") for node in nodes):
        raise UserError(
            "No node of the cluster has cores for Ray. Add a worker node or, if an autoscaler will, "
            f"say what it may add, as in {AUTOSCALE}={AUTOSCALE_EXAMPLE}."
        )
    return nodes


def autoscaled_nodes() -> list[dict[str, float]]:
    """Ray's autoscaler does not tell jobs how far it may go, so the environment does."""
    if not (told := os.environ.get(AUTOSCALE)):
        return []
    if not (match := re.fullmatch(r"nodes=([1-9]\d{0,3}),gpus=(\d+),cores=([1-9]\d*)", told.replace(" ", "").lower())):
        raise UserError(f"Write {AUTOSCALE} as {AUTOSCALE_EXAMPLE}, with each node's GPUs and cores, not as {told!r}.")
    count, gpus, cores = map(int, match.groups())
    return [{"GPU": gpus, "CPU": cores}] * count


@contextmanager
def needing(share: Share) -> Iterator[None]:
    """Ends the flow when no nodes for this share have been alive for too long. Busy ones are waited for."""
    minutes, missed_since = number_from(WAIT, 30), None

    def check() -> None:
        nonlocal missed_since
        if fits(share, living_nodes().values()):
            missed_since = None
        elif missed_since is None:
            missed_since = time.monotonic()
            log.warning("Waiting up to %g minutes for the cluster to have %s.", minutes, share)
        elif time.monotonic() > missed_since + 60 * minutes:
            raise UserError(
                f"For {minutes:g} minutes, the cluster has not had {share}. Add nodes, ask for fewer `workers` "
                f"or raise {WAIT}. Then the same command goes on from what is finished."
            )

    with watchdog(check, LOOK_SECONDS):
        yield
