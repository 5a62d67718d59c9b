"""What the cluster can give, now or once its autoscaler has grown it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ray._private.state import state

from actorlab.components.errors import UserError
from actorlab.components.platform.addresses import number_from
from actorlab.components.platform.cluster import living_nodes
from actorlab.components.platform.placement import Share, fits
from actorlab.components.platform.watchdog import watchdog

WAIT = "ACTORLAB_WAIT_MINUTES"
LOOK_SECONDS = 2
MOST_OF_A_KIND = 1000  # for a kind of node that the autoscaler has no bound on

log = logging.getLogger(__name__)


def node_resources() -> list[dict[str, float]]:
    """What each node has, such as CPU and GPU, with the cluster at its largest."""
    config = state.get_cluster_config()  # Ray's public view of it has only the totals
    kinds = config.node_group_configs if config else ()
    nodes = [
        dict(kind.resources) for kind in kinds for _ in range(kind.max_count if kind.max_count >= 0 else MOST_OF_A_KIND)
    ]
    nodes = max(nodes, list(living_nodes().values()), key=lambda some: [_total(some, "GPU"), _total(some, "CPU")])
    if not _total(nodes, "CPU"):
        raise UserError("No node of the cluster has cores for Ray, and it has no autoscaler. Add a worker node.")
    return nodes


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


def _total(nodes: list[dict[str, float]], resource: str) -> float:
    return sum(node.get(resource, 0) for node in nodes)
