"""The settings of the training loop. This module can be imported without DeepSpeed."""

import json
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, SerializationInfo, model_serializer, model_validator

from actorlab.core.paths import StoragePath
from actorlab.core.section import FINGERPRINT, Section

LATEST_CHECKPOINT = "latest.json"  # written last, so it marks a complete checkpoint


class TrainSettings(Section):
    """The batch, optimiser, schedule, hardware and logging settings of a training."""

    section: ClassVar[str] = "train"  # this section's key in params.yaml
    cpu_recipe: ClassVar[str] = "default"  # the recipe to suggest when a CPU is too slow
    unset_micro_batch: ClassVar[int] = 8  # what a fingerprint holds when `micro_batch` is null

    steps: int = Field(10_000, ge=1, description="The number of optimiser steps.")
    batch: int = Field(16, ge=1, description="The global batch size, whatever the number of workers.")
    micro_batch: int | None = Field(
        None, ge=1, description="The most samples in one forward pass. `null` takes as many as fit in memory."
    )

    optimizer: Literal["adamw", "sgd"] = Field(
        "adamw", description="The optimiser. `sgd` uses Nesterov momentum of 0.9."
    )
    lr: float = Field(1e-3, gt=0, description="The peak learning rate.")
    weight_decay: float = Field(0.01, ge=0, description="The weight decay. It is never applied to biases and scales.")
    max_grad_norm: float = Field(0, ge=0, description="Clip gradients to this norm. 0 does not clip.")

    schedule: Literal["cosine", "steps"] = Field("cosine", description="How the learning rate decays after warm-up.")
    warmup_steps: int = Field(200, ge=0, description="The number of steps over which the learning rate rises to `lr`.")
    warmup_from: float = Field(0, ge=0, le=1, description="The fraction of `lr` at which warm-up starts.")
    drop_at: tuple[int, ...] = Field(
        (), description="The steps at which the `steps` schedule divides the learning rate by 10."
    )

    workers: int | None = Field(
        None, ge=1, description="The number of training workers. `null` starts one for each GPU, or one on the CPU."
    )
    loaders: int | None = Field(
        None,
        ge=0,
        description="The number of data loader processes for each worker. `null` chooses it from the worker's cores.",
    )
    zero: Literal[0, 1, 2, 3] = Field(0, description="DeepSpeed's ZeRO stage.")
    offload: bool = Field(
        False, description="Keep the optimiser's state in host memory. This needs ZeRO stage 1 or above."
    )
    precision: Literal["auto", "bf16", "fp32"] = Field(
        "auto", description="The compute precision. `auto` uses bf16 on a GPU or CPU that supports it."
    )
    max_cpu_hours: float | None = Field(
        24, gt=0, description="Refuse a training on a CPU that would take longer than this. `null` sets no limit."
    )

    log_every: int = Field(10, ge=1, description="The number of steps between points on the training curves.")
    checkpoint_every: int = Field(500, ge=1, description="The number of steps between checkpoints.")
    validate_every: int = Field(
        1000, ge=1, description="The number of steps between validations. The weights that score best are kept."
    )
    validation_keyframes: int = Field(2000, ge=1, description="The most keyframes that each validation scores.")

    @model_validator(mode="after")
    def _drops_need_their_schedule(self) -> Self:
        if self.drop_at and self.schedule != "steps":
            raise ValueError("drop_at works only with `schedule: steps`")
        return self

    @model_validator(mode="after")
    def _offload_needs_zero(self) -> Self:
        if self.offload and not self.zero:
            raise ValueError("offload works only with `zero` at 1, 2 or 3")
        return self

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: Any, info: SerializationInfo) -> Any:
        """Keep the fingerprint that these settings had in version 0.1, by which workspaces find their results."""
        fields = super()._serialize(serialize, info)
        if info.context == FINGERPRINT:
            del fields["max_cpu_hours"]
            fields["micro_batch"] = self.micro_batch or self.unset_micro_batch
        return fields

    def for_fingerprint(self) -> Self:
        """Reset the settings that only affect how training is executed, so that changing one keeps the checkpoints."""
        execution = {"workers", "micro_batch", "loaders", "compile", "max_cpu_hours", "log_every", "checkpoint_every"}
        return type(self)(**self.model_dump(exclude=execution))


def checkpointed_step(folder: StoragePath) -> int:
    """Return the step of the latest complete checkpoint in the folder, or 0 if there is none."""
    latest = folder / LATEST_CHECKPOINT
    return json.loads(latest.read_bytes())["step"] if latest.exists() else 0
