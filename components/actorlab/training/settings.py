"""What the training loop is told."""

import json
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, SerializationInfo, model_serializer, model_validator

from actorlab.core.places import Place
from actorlab.core.section import FINGERPRINT, Section

LATEST_CHECKPOINT = "latest.json"  # written last, so it marks a whole one


def checkpointed_step(folder: Place) -> int:
    latest = folder / LATEST_CHECKPOINT
    return json.loads(latest.read_bytes())["step"] if latest.exists() else 0


class TrainSettings(Section):
    section: ClassVar[str] = "train"  # its key in params.yaml
    cpu_recipe: ClassVar[str] = "default-cpu"
    unset_micro_batch: ClassVar[int] = 8  # in fingerprints

    steps: int = Field(10_000, ge=1, description="Optimiser steps")
    batch: int = Field(16, ge=1, description="The global batch, whatever the number of workers")
    micro_batch: int | None = Field(None, ge=1, description="The most in one forward pass; null: as many as fit")

    optimizer: Literal["adamw", "sgd"] = Field("adamw", description="sgd has Nesterov momentum of 0.9")
    lr: float = Field(1e-3, gt=0, description="The peak learning rate")
    weight_decay: float = Field(0.01, ge=0, description="On weights; never on biases and scales")
    max_grad_norm: float = Field(0, ge=0, description="Clip gradients to this norm; 0 does not clip")

    schedule: Literal["cosine", "steps"] = Field("cosine", description="How the rate falls after warm-up")
    warmup_steps: int = Field(200, ge=0, description="Steps over which the rate rises")
    warmup_from: float = Field(0, ge=0, le=1, description="The share of `lr` that it rises from")
    drop_at: tuple[int, ...] = Field((), description="Where the `steps` schedule divides the rate by 10")

    workers: int | None = Field(None, ge=1, description="null: one for each GPU, or one on the CPU")
    loaders: int | None = Field(None, ge=0, description="Processes that read video for a worker; null fits its cores")
    zero: Literal[0, 1, 2, 3] = Field(0, description="DeepSpeed's ZeRO stage")
    offload: bool = Field(False, description="Keep the optimiser's state in the host's memory; needs ZeRO 1 or above")
    precision: Literal["auto", "bf16", "fp32"] = Field("auto", description="auto: bf16 on a GPU or CPU that has it")
    max_cpu_hours: float | None = Field(24, gt=0, description="Refuse a longer training on a CPU; null: no limit")

    log_every: int = Field(10, ge=1, description="Steps between points on the curves")
    checkpoint_every: int = Field(500, ge=1, description="Steps between checkpoints")
    validate_every: int = Field(1000, ge=1, description="Steps between validations; the best weights are kept")
    validation_keyframes: int = Field(2000, ge=1, description="The most keyframes that each validation scores")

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
        """Results in workspaces are found by the fingerprint that these settings had in version 0.1."""
        fields = serialize(self)
        if info.context == FINGERPRINT:
            del fields["max_cpu_hours"]
            fields["micro_batch"] = self.micro_batch or self.unset_micro_batch
        return fields

    def essence(self) -> Self:
        """Without the settings that only say how the work is done, so that changing one keeps the checkpoints."""
        how = {"workers", "micro_batch", "loaders", "compile", "max_cpu_hours", "log_every", "checkpoint_every"}
        return type(self)(**self.model_dump(exclude=how))
