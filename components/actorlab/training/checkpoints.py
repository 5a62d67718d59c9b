"""Saving a training in progress, and picking it up again."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from unittest.mock import patch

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
ZERO_CLASSES = [LossScaler, ZeroStageEnum, fragment_address]


@dataclass
class Position:
    """With the engine's and the task's state, this is all there is: samples, rates and dropout follow from the step."""

    step: int = 0
    best_score: float = -math.inf
    best_step: int = 0


class Checkpoints:
    """A folder that holds the latest whole checkpoint, and the best model so far."""

    def __init__(self, folder: StoragePath, task_state: dict[str, torch.Tensor]) -> None:
        self._folder, self._task_state = folder, task_state

    def model_folder(self, step: int) -> StoragePath:
        return self._folder / f"model-{step}"

    def save(self, engine: Engine, position: Position) -> None:
        """Every worker calls this. The checkpoint counts only once all of them have written their part."""
        state, rank = self._folder / f"state-{position.step}", dist.get_rank()
        with staged_write(state / f"worker-{rank}") as draft:  # apart, as the workers may share no disk
            (draft / ENGINE_STATE).mkdir(parents=True)
            engine.save_checkpoint(draft, tag=ENGINE_STATE, save_latest=False)
            if rank == 0 and self._task_state:
                save_file(self._task_state, draft / ENGINE_STATE / TASK_STATE)
        dist.barrier()
        if rank == 0:
            with staged_write(self._folder / LATEST_CHECKPOINT) as draft:
                draft.write_text(
                    json.dumps({"format_version": FORMAT_VERSION, "workers": dist.get_world_size(), **asdict(position)})
                )
            everything: list[StoragePath] = [*self._folder.iterdir()]
            for old in everything:
                if old.name.startswith(("state-", "model-")) and old not in (
                    state,
                    self.model_folder(position.best_step),
                ):
                    remove_tree(old)
        dist.barrier()

    def restore(self, engine: Engine) -> Position:
        if not (self._folder / LATEST_CHECKPOINT).exists():
            return Position()
        fields = json.loads((self._folder / LATEST_CHECKPOINT).read_bytes())
        check_format_version(fields.pop("format_version"), FORMAT_VERSION, self._folder)
        workers, position = fields.pop("workers"), Position(**fields)
        if workers != dist.get_world_size() and engine.zero_optimization():
            raise UserError(
                f"ZeRO gave each of {workers} workers its own part of the optimiser's state, and DeepSpeed cannot "
                f"divide those again. Set `workers` to {workers}, or delete {self._folder} to start afresh."
            )
        with (
            self._parts(position.step, {0, dist.get_rank() if engine.zero_optimization() else 0}) as parts,
            # DeepSpeed asks torch for an unrestricted pickle; this variable overrules it.
            patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
            torch.serialization.safe_globals(ZERO_CLASSES),
        ):
            loaded, _ = engine.load_checkpoint(parts.parent, tag=parts.name)
            assert loaded, "DeepSpeed only warns when the files are missing"
            for name, saved in load_file(parts / TASK_STATE).items() if self._task_state else ():
                self._task_state[name].copy_(saved)
        return position

    @contextmanager
    def _parts(self, step: int, ranks: set[int]) -> Iterator[Path]:
        """One folder with what these workers wrote."""
        with scratch_folder() as scratch, ExitStack() as copies:
            for rank in ranks:
                part = copies.enter_context(fresh_copy(self._folder / f"state-{step}" / f"worker-{rank}"))
                for file in (part / ENGINE_STATE).iterdir():
                    (scratch / file.name).symlink_to(file.absolute())
            # DeepSpeed wants every worker's shard to be there, but reads only its own.
            for shard in list(scratch.glob("*zero_pp_rank_0_*optim_states.pt")):
                for rank in set(range(dist.get_world_size())) - ranks:
                    shard.with_name(shard.name.replace("pp_rank_0", f"pp_rank_{rank}")).touch()
            yield scratch
