"""Working out the settings of a published checkpoint that the shapes of its tensors do not reveal.

They come from the configuration that PySlowFast saves in a checkpoint, from the user, or from the published models that
have those shapes. A setting that none of these decides is an error.
"""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

from ruamel.yaml import YAML, YAMLError

from actorlab.core.errors import UserError
from actorlab.models.action.converters.key_names import Family

log = logging.getLogger(__name__)


class RunConfig(TypedDict, total=False):
    """The sampling, preprocessing and network options that a checkpoint was trained with."""

    frames: int
    stride: int
    alpha: int
    aligned: bool
    size: int
    dilate: bool
    pixel_mean: tuple[float, ...]  # in RGB order
    pixel_std: tuple[float, ...]
    bgr: bool
    non_local_time_pool: bool
    non_local_group: int


class Architecture(NamedTuple):
    """The traits that a checkpoint's shapes reveal, and that tell published models apart."""

    depth: int
    lateral_span: int | None = None  # None for I3D
    non_local: bool = False
    fewer_temporal_kernels: bool = False  # SlowFast R101's "50_50": most blocks of res4 see single frames


class PublishedModel(NamedTuple):
    """A published model, with its architecture and its configuration."""

    name: str  # of its file or its configuration
    families: tuple[Family, ...]
    architecture: Architecture
    outputs: int
    config: RunConfig

    @property
    def samplings(self) -> set[str]:
        """The "frames x stride" that a file name may state, for the fast path or for the slow one."""
        frames, stride, alpha = self.config["frames"], self.config["stride"], self.config.get("alpha", 1)
        return {f"{frames}x{stride}", f"{frames // alpha}x{stride * alpha}"}


# PySlowFast reads Caffe2 files and saves them again under its own names.
FAIR: tuple[Family, ...] = ("caffe2", "pyslowfast")
KINETICS: tuple[Family, ...] = (*FAIR, "pytorchvideo")
I3D_8X8 = RunConfig(frames=8, stride=8, aligned=False)
I3D_32X2 = RunConfig(frames=32, stride=2, aligned=False)
SLOWFAST_4X16 = RunConfig(frames=32, stride=2, alpha=8, aligned=False)
SLOWFAST_8X8 = RunConfig(frames=32, stride=2, alpha=4, aligned=False)
SLOWFAST_16X8 = RunConfig(frames=64, stride=2, alpha=4, aligned=False)
R101_50_50, R101_50_50_NLN = Architecture(101, 5, False, True), Architecture(101, 5, True, True)
PUBLISHED = (
    PublishedModel("I3D_8x8_R50", KINETICS, Architecture(50), 400, I3D_8X8),
    PublishedModel("I3D_NLN_8x8_R50", FAIR, Architecture(50, None, True), 400, I3D_8X8),
    PublishedModel("ava_r50", ("caffe2",), Architecture(50, None, True), 80, I3D_32X2),
    PublishedModel("ava_r101", ("caffe2",), Architecture(101, None, True), 80, I3D_32X2),
    PublishedModel("SLOWFAST_4x16_R50", KINETICS, Architecture(50, 5), 400, SLOWFAST_4X16),
    PublishedModel("SLOWFAST_8x8_R50", KINETICS, Architecture(50, 7), 400, SLOWFAST_8X8),
    PublishedModel("SLOWFAST_8x8_R101", KINETICS, Architecture(101, 5), 400, SLOWFAST_8X8),
    PublishedModel("SLOWFAST_16x8_R101_50_50", KINETICS, R101_50_50, 400, SLOWFAST_16X8),
    PublishedModel(
        "SLOWFAST_NLN_16x8_R101_50_50", FAIR, R101_50_50_NLN, 400, SLOWFAST_16X8 | {"non_local_time_pool": False}
    ),
    PublishedModel("SLOWFAST_8x8_R50_DETECTION", ("pytorchvideo",), Architecture(50, 7), 80, SLOWFAST_8X8),
    PublishedModel("SLOWFAST_32x2_R50", FAIR, Architecture(50, 7), 80, SLOWFAST_8X8),
    PublishedModel(
        "SLOWFAST_32x2_R50_SHORT", ("pyslowfast",), Architecture(50, 7), 80, SLOWFAST_8X8 | {"aligned": True}
    ),
    PublishedModel("SLOWFAST_32x2_R101_50_50", FAIR, R101_50_50_NLN, 80, SLOWFAST_8X8),
    PublishedModel("SLOWFAST_64x2_R101_50_50", FAIR, R101_50_50_NLN, 80, SLOWFAST_16X8),
    PublishedModel("resnet50_4x16f", ("alphaction",), Architecture(50, 5), 80, SLOWFAST_4X16),
    PublishedModel("resnet101_8x8f", ("alphaction",), Architecture(101, 5), 80, SLOWFAST_8X8),
)
OPTION_NAMES = {
    "frames": "--frames",
    "stride": "--stride",
    "alpha": "--alpha (for a training, action.backbone.alpha)",
    "aligned": "--aligned or --no-aligned",
}
# PySlowFast's loaders for these datasets decode with OpenCV, and normalise before they reorder the channels.
DECODED_AS_BGR = ("ava", "charades", "ssv2")


def matching_published(path: Path, family: Family, architecture: Architecture, outputs: int) -> list[PublishedModel]:
    """Return the published models that a file may be. Its name can only narrow down those that have its shapes."""
    fitting = [one for one in PUBLISHED if family in one.families and one.architecture == architecture]
    if stated := set(re.findall(r"(?<!\d)\d\d?x\d\d?(?!\d)", path.name)):
        fitting = [one for one in fitting if stated & one.samplings]
    fitting = [one for one in fitting if one.outputs == outputs] or fitting
    named = [one for one in fitting if one.name.lower() in path.name.lower()]
    return [max(named, key=lambda one: len(one.name))] if named else fitting


def resolve_run_config(
    path: Path, needed: Collection[str], saved: RunConfig, given: RunConfig, published: list[PublishedModel]
) -> RunConfig:
    """Combine the saved, given and published settings, and refuse a file for which a `needed` one is ambiguous."""
    known: dict[str, Any] = {**given, **saved}
    for key, value in given.items():
        if known[key] != value:
            raise UserError(f"The configuration saved in {path} has {key}={known[key]}, but {value} was given.")
    unknown = [key for key in needed if key not in known]
    values = {key: {one.config.get(key) for one in published} for key in unknown}
    if undecided := [key for key in unknown if len(values[key]) != 1]:
        alike = " and ".join(f"{one.name} ({_format_settings(one.config, undecided)})" for one in published)
        raise UserError(
            f"{path} does not record all the settings that it needs. "
            f"Its shapes and name fit {alike or 'no published model'}. "
            f"Give {', '.join(OPTION_NAMES[key] for key in undecided)}."
        )
    rest = published[0].config if len(published) == 1 else {}
    config = cast(RunConfig, {**rest, **known, **{key: values[key].pop() for key in unknown}})
    if unknown:
        names = " and ".join(one.name for one in published)
        log.info(
            "%s has the shapes of the published %s, so it gets %s.", path.name, names, _format_settings(config, unknown)
        )
    return config


def read_saved_config(path: Path, text: object, family: Family, architecture: Architecture) -> RunConfig:
    """Read the YAML that PySlowFast saves beside the weights, also when it trains one of PyTorchVideo's networks."""
    if not isinstance(text, str):
        return RunConfig()
    try:
        cfg = {
            f"{name}.{key}": value
            for name, section in YAML(typ="safe").load(text).items()
            if isinstance(section, dict)
            for key, value in section.items()
        }
        _require_supported(path, cfg, architecture)
        config = _read_keys(cfg, family, architecture) | _read_colours(cfg)
    except (YAMLError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"Cannot read the configuration saved in {path}: {error}") from error
    return cast(RunConfig, config)


def _read_keys(cfg: dict[str, Any], family: Family, architecture: Architecture) -> dict[str, Any]:
    keys = {"frames": "DATA.NUM_FRAMES", "stride": "DATA.SAMPLING_RATE", "size": "DATA.TEST_CROP_SIZE"}
    if architecture.lateral_span:
        keys["alpha"] = "SLOWFAST.ALPHA"
    config: dict[str, Any] = {name: int(cfg[key]) for name, key in keys.items() if key in cfg}
    # PyTorchVideo's detection head reads neither of these.
    if family == "pyslowfast" and cfg.get("DETECTION.ENABLE"):
        if "DETECTION.ALIGNED" in cfg:
            config["aligned"] = bool(cfg["DETECTION.ALIGNED"])
        if "RESNET.SPATIAL_DILATIONS" in cfg:
            config["dilate"] = cfg["RESNET.SPATIAL_DILATIONS"][3][0] == 2
    if architecture.non_local and architecture.lateral_span and "NONLOCAL.POOL" in cfg:
        config["non_local_time_pool"] = cfg["NONLOCAL.POOL"][2][0][0] == 2
    if architecture.non_local and not architecture.lateral_span and "NONLOCAL.GROUP" in cfg:
        config["non_local_group"] = config["frames"] // 2 // cfg["NONLOCAL.GROUP"][1][0]
    return config


def _read_colours(cfg: dict[str, Any]) -> dict[str, Any]:
    dataset = str(cfg.get("TRAIN.DATASET", "ava" if cfg.get("DETECTION.ENABLE") else "")).lower()
    order = -1 if dataset in DECODED_AS_BGR else 1
    bgr = bool(cfg.get("AVA.BGR")) if dataset == "ava" else dataset in DECODED_AS_BGR
    keys = {"pixel_mean": "DATA.MEAN", "pixel_std": "DATA.STD"}
    statistics = {name: tuple(map(float, cfg[key][::order])) for name, key in keys.items() if key in cfg}
    return statistics | {"bgr": bgr != bool(cfg.get("DATA.REVERSE_INPUT_CHANNEL"))}


def _require_supported(path: Path, cfg: dict[str, Any], architecture: Architecture) -> None:
    """Refuse a configuration that would change what the network computes in a way that ours cannot follow."""
    paths = 2 if architecture.lateral_span else 1
    dilated = cfg.get("RESNET.SPATIAL_DILATIONS", [[1]] * 4)[3][0] == 2
    supported: dict[str, Any] = {
        "MODEL.ARCH": "slowfast" if paths == 2 else "i3d",
        "RESNET.STRIDE_1X1": False,
        "RESNET.SPATIAL_DILATIONS": [[one] * paths for one in (1, 1, 1, 2 if dilated else 1)],
        "RESNET.SPATIAL_STRIDES": [[one] * paths for one in (1, 2, 2, 1 if dilated else 2)],
    }
    if cfg.get("DETECTION.ENABLE"):
        supported |= {"DETECTION.ROI_XFORM_RESOLUTION": 7, "DETECTION.SPATIAL_SCALE_FACTOR": 16 if dilated else 32}
    if architecture.non_local:
        supported["NONLOCAL.INSTANTIATION"] = "dot_product" if paths == 2 else "softmax"
    wrong = [key for key, value in supported.items() if cfg.get(key, value) != value]
    if architecture.non_local:
        # Each is listed by stage from res2, and then by path. Only the slow path has non-local blocks.
        pools = [stage[0] for stage in cfg.get("NONLOCAL.POOL", [])[paths:3]]
        wrong += ["NONLOCAL.POOL" for pool in pools if pool != [1, 2, 2] and (paths == 1 or pool != [2, 2, 2])]
        wrong += ["NONLOCAL.GROUP" for stage in cfg.get("NONLOCAL.GROUP", [])[2:3] if stage[0] != 1]
    if wrong:
        raise UserError(f"{path} was trained with {wrong[0]}={cfg[wrong[0]]}, which our networks do not support.")


def _format_settings(config: RunConfig, keys: Collection[str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in config.items() if key in keys)
