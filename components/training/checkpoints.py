"""Saving a training in progress, and picking it up again."""

import json
import math
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from safetensors.torch import load_file, save_file

from actorlab.components.atomic import replacing
from actorlab.components.errors import UserError, require_format
from actorlab.components.training.engine import Engine
from actorlab.components.training.settings import LATEST_CHECKPOINT

FORMAT_VERSION = 1
TASK_STATE = "task.safetensors"
ZERO_CLASSES = [LossScaler, ZeroStageEnum, fragment_address]


@dataclass
class Position:
    """With the engine's and the task's state, this is all there is: samples, rates and dropout follow from the step."""

    step: int = 0
    best_score: float = -math.inf
    best_step: int = 0


class Checkpoints:
    """A folder that holds the latest whole checkpoint, and the best model so far."""

    def __init__(self, folder: Path, task_state: dict[str, torch.Tensor]) -> None:
        self._folder, self._task_state = folder, task_state

    def model_folder(self, step: int) -> Path:
        return self._folder / f"model-{step}"

    def save(self, engine: Engine, position: Position) -> None:
        """Every worker calls this. The checkpoint counts only once all of them have written their part."""
        state = f"state-{position.step}"
        engine.save_checkpoint(self._folder, tag=state, save_latest=False)
        if dist.get_rank() == 0:
            if self._task_state:
                save_file(self._task_state, self._folder / state / TASK_STATE)
            with replacing(self._folder / LATEST_CHECKPOINT) as draft:
                draft.write_text(
                    json.dumps({"format_version": FORMAT_VERSION, "workers": dist.get_world_size(), **asdict(position)})
                )
            for old in [*self._folder.glob("state-*"), *self._folder.glob("model-*")]:
                if old not in (self._folder / state, self.model_folder(position.best_step)):
                    shutil.rmtree(old)
        dist.barrier()

    def restore(self, engine: Engine) -> Position:
        if not (self._folder / LATEST_CHECKPOINT).exists():
            return Position()
        fields = json.loads((self._folder / LATEST_CHECKPOINT).read_text())
        require_format(fields.pop("format_version"), FORMAT_VERSION, self._folder)
        workers, position = fields.pop("workers"), Position(**fields)
        if workers != dist.get_world_size() and engine.zero_optimization():
            raise UserError(
                f"ZeRO divided this checkpoint among {workers} workers. Use as many, or delete {self._folder}."
            )
        # DeepSpeed asks torch for an unrestricted pickle; this variable overrules it.
        with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"), torch.serialization.safe_globals(ZERO_CLASSES):
            loaded, _ = engine.load_checkpoint(self._folder, tag=f"state-{position.step}")
        assert loaded, "DeepSpeed only warns when the files are missing"
        if self._task_state:
            for name, saved in load_file(self._folder / f"state-{position.step}" / TASK_STATE).items():
                self._task_state[name].copy_(saved)
        return position
