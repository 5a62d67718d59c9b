"""The `detector` section of the settings: the ensemble members that `train-detector` trains."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, StringConstraints, ValidationInfo, field_validator

from actorlab.core.section import Section, fingerprint
from actorlab.models.detection.pictures import PictureSettings
from actorlab.models.detection.rcnn.settings import NetworkSettings
from actorlab.training.settings import TrainSettings

# A member's name becomes a folder, a metric and a registered model.
MemberName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,49}$")]


class DetectorTrainSettings(TrainSettings):
    """The training loop's settings, with the defaults for a detector."""

    section, cpu_recipe, unset_micro_batch = "detector.train", "crowd-cpu", 2

    lr: float = Field(4e-4, gt=0, description="The peak learning rate.")
    max_grad_norm: float = Field(10, ge=0, description="Clip gradients to this norm. 0 does not clip.")


class MemberSettings(Section):
    """Everything that configures the training of one detector."""

    seed: int = Field(0, ge=0, description="With a member's name, this seeds its initial weights and its sampling.")
    start_from: str | None = Field(
        None,
        description="The weights to start from: `coco`, the URL or file of released weights, or a trained member's "
        "folder.",
    )
    extra_data: dict[str, PositiveFloat] = Field(
        {},
        description="Other datasets under `data/`, each with the number of its images to draw for one image of the "
        "main dataset.",
    )
    backbone_lr: float = Field(
        0.25, gt=0, description="The backbone's learning rate, as a multiple of `detector.train.lr`."
    )
    network: NetworkSettings = NetworkSettings()
    pictures: PictureSettings = PictureSettings()
    train: DetectorTrainSettings = DetectorTrainSettings()

    def member_seed(self, name: str) -> int:
        """Return the named member's seed. Members with equal settings must differ, or fusing them adds nothing."""
        return int(fingerprint(self.seed, name)[:7], 16)


class DetectorSettings(MemberSettings):
    """The settings that all members share, and the members with their own overrides."""

    members: dict[MemberName, MemberSettings] = Field(
        {}, description="The detectors to train, by name, each with the `detector` settings in which it differs."
    )

    @field_validator("members", mode="before")
    @classmethod
    def _fill_in_shared_settings(cls, members: Any, info: ValidationInfo) -> Any:
        if not isinstance(members, dict):
            return {} if members is None else members
        return {name: _merge_settings(info.data, {} if own is None else own) for name, own in members.items()}


def _merge_settings(shared: dict[str, Any], own: Any) -> Any:
    """Override the shared settings with a member's own. Sections merge key by key; other values are replaced whole."""
    if not isinstance(own, dict):
        return own
    sections = [key for key in own if isinstance(shared.get(key), Section) and isinstance(own[key], dict)]
    return shared | own | {key: shared[key].model_dump() | own[key] for key in sections}
