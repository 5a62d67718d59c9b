"""Saving and restoring the checkpoints of a training.

A training's folder holds `state-STEP/worker-RANK/` with DeepSpeed's files, `model-STEP/` with the best weights so far,
and `latest.json`, which names both steps.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from safetensors.torch import load_file, save_file

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError, check_format_version
from actorlab.core.paths import StoragePath, fresh_copy, remove_tree, staged_write
from actorlab.training.engine import Engine
from actorlab.training.settings import LATEST_CHECKPOINT

FORMAT_VERSION = 1
ENGINE_STATE, TASK_STATE = "engine", "task.safetensors"
# The classes that ZeRO pickles into its state, beside tensors and plain values.
SAFE_GLOBALS = [LossScaler, ZeroStageEnum, fragment_address]
FORCE_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


@dataclass
class TrainState:
    """The loop's own part of a checkpoint. Samples, learning rates and dropout all follow from the step."""

    step: int = 0
    best_score: float = -math.inf
    best_step: int = 0


class Checkpointer:
    """Keeps the latest complete checkpoint and the best model so far in one folder."""

    def __init__(self, folder: StoragePath, task_state: dict[str, torch.Tensor]) -> None:
        self._folder, self._task_state = folder, task_state

    def model_folder(self, step: int) -> StoragePath:
        """Return the folder for the weights that are saved after this step."""
        return self._folder / f"model-{step}"

    def save(self, engine: Engine, state: TrainState) -> None:
        """Write a checkpoint and delete the older ones.

        Every worker calls this. The checkpoint is valid only once all of them have written their part.
        """
        current, rank = self._folder / f"state-{state.step}", dist.get_rank()
        with staged_write(current / f"worker-{rank}") as staged:  # a folder each: workers may share no disk
            (staged / ENGINE_STATE).mkdir(parents=True)
            engine.save_checkpoint(staged, tag=ENGINE_STATE, save_latest=False)
            if rank == 0 and self._task_state:
                save_file(self._task_state, staged / ENGINE_STATE / TASK_STATE)
        dist.barrier()
        if rank == 0:
            with staged_write(self._folder / LATEST_CHECKPOINT) as staged:
                staged.write_text(
                    json.dumps({"format_version": FORMAT_VERSION, "workers": dist.get_world_size(), **asdict(state)})
                )
            keep = current, self.model_folder(state.best_step)
            contents: list[StoragePath] = [*self._folder.iterdir()]
            for old in contents:
                if old.name.startswith(("state-", "model-")) and old not in keep:
                    remove_tree(old)
        dist.barrier()

    def restore(self, engine: Engine) -> TrainState:
        """Load the latest checkpoint into the engine and the task's state. With none, return the state of step 0."""
        if not (self._folder / LATEST_CHECKPOINT).exists():
            return TrainState()
        fields = json.loads((self._folder / LATEST_CHECKPOINT).read_bytes())
        check_format_version(fields.pop("format_version"), FORMAT_VERSION, self._folder)
        workers, state = fields.pop("workers"), TrainState(**fields)
        if workers != dist.get_world_size() and engine.zero_optimization():
            raise UserError(
                "The checkpoint cannot be resumed with a different number of workers, because ZeRO gave each of "
                f"{workers} workers its own part of the optimiser's state. Set `workers` to {workers}, or delete "
                f"{self._folder} to train from the start."
            )
        ranks = {0, dist.get_rank()} if engine.zero_optimization() else {0}
        with self._merged_shards(state.step, ranks) as shards, _weights_only_loading():
            loaded, _ = engine.load_checkpoint(shards.parent, tag=shards.name)
            assert loaded, "DeepSpeed only warns when the files are missing"
            for name, saved in load_file(shards / TASK_STATE).items() if self._task_state else ():
                self._task_state[name].copy_(saved)
        return state

    @contextmanager
    def _merged_shards(self, step: int, ranks: set[int]) -> Iterator[Path]:
        """Yield one local folder that links to the files of these workers, as DeepSpeed expects to find them."""
        with scratch_folder() as scratch, ExitStack() as copies:
            for rank in ranks:
                worker_folder = copies.enter_context(fresh_copy(self._folder / f"state-{step}" / f"worker-{rank}"))
                for file in (worker_folder / ENGINE_STATE).iterdir():
                    (scratch / file.name).symlink_to(file.absolute())
            # DeepSpeed checks that every worker's shard exists, but reads only its own.
            for shard in list(scratch.glob("*zero_pp_rank_0_*optim_states.pt")):
                for rank in set(range(dist.get_world_size())) - ranks:
                    shard.with_name(shard.name.replace("pp_rank_0", f"pp_rank_{rank}")).touch()
            yield scratch


@contextmanager
def _weights_only_loading() -> Iterator[None]:
    """Make `torch.load` refuse any pickled object but tensors, plain values and ZeRO's own classes.

    DeepSpeed passes `weights_only=False`, and has no setting to change that. This documented variable of torch
    overrides the argument. It is put back afterwards, so that it does not affect a user's own code in this process.
    """
    previous = os.environ.get(FORCE_WEIGHTS_ONLY)
    os.environ[FORCE_WEIGHTS_ONLY] = "1"
    try:
        with torch.serialization.safe_globals(SAFE_GLOBALS):
            yield
    finally:
        if previous is None:
            del os.environ[FORCE_WEIGHTS_ONLY]
        else:
            os.environ[FORCE_WEIGHTS_ONLY] = previous
