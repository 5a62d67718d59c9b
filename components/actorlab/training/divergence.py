"""Finding where a loss stopped being finite, without making the device wait at every step."""

from typing import Any

import torch
import torch.distributed as dist

from actorlab.core.errors import UserError
from actorlab.training.sampling import Sampler
from actorlab.training.task import Task

SAMPLES_NAMED = 16


def divergence(losses: list[torch.Tensor], steps_done: int, sampler: Sampler, task: Task[Any]) -> UserError:
    """`losses` are those of this worker's latest passes. Every worker calls this, and gets the same error."""
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, torch.stack(losses).cpu())
    # The first that is not finite or, if only their sum overflowed, the largest.
    sizes = torch.stack(everyones, dim=1).abs().nan_to_num(torch.inf, torch.inf)
    latest, rank = divmod(int(sizes.argmax()), sampler.workers)
    step, forward_pass = divmod(steps_done * sampler.passes - len(losses) + latest, sampler.passes)
    samples = sampler.share(step, rank, forward_pass)
    names = list(dict.fromkeys(task.describe(samples if len(samples) else sampler.global_batch(step)[:1])))
    more = f" and {len(names) - SAMPLES_NAMED} more" if len(names) > SAMPLES_NAMED else ""
    return UserError(
        f"The loss stopped being finite at step {step + 1}, on {'; '.join(names[:SAMPLES_NAMED])}{more}. "
        "If their labels are sound, try a lower `lr`."
    )
