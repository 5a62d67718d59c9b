"""Converting CrowdDet's and torchvision's released weights, and loading weights into a network with more parts."""

import re
from pathlib import Path

import torch
from torch import Tensor

from actorlab.core.errors import UserError
from actorlab.models.detection.rcnn.heads import OUTPUTS, REFINE_REPEATS
from actorlab.models.detection.rcnn.network import STAGES, CascadeRCNN
from actorlab.models.detection.rcnn.settings import NetworkSettings
from actorlab.models.weights import StateDict, mismatched_keys, read_state_dict

COCO_WEIGHTS_URL = "https://download.pytorch.org/models/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth"
COCO_RATIOS, CROWDDET_RATIOS = (0.5, 1, 2), (1, 2, 3)
COCO_CLASSES = 91  # with background, and with the ids that COCO leaves unused
TORCHVISION_LONG_SIDE = 1333
PARTS = ("weight", "bias")
NORM_EPSILON = 1e-5
# Released files lack these tensors, and the network's own values are right for them.
NOT_IN_CHECKPOINTS = re.compile(r"backbone\.pixel_(mean|std)|.*\.num_batches_tracked")


def convert_detector_checkpoint(path: Path) -> tuple[StateDict, NetworkSettings]:
    """Read a CrowdDet or torchvision checkpoint, and return its tensors under our names and the network they fit."""
    theirs = read_state_dict(path)
    is_crowddet = "RCNN.fc1.weight" in theirs
    if not is_crowddet and "roi_heads.box_head.fc6.weight" not in theirs:
        raise UserError(f"{path} is neither a CrowdDet R-CNN nor torchvision's fasterrcnn_resnet50_fpn.")
    try:
        ours = _from_crowddet(theirs) if is_crowddet else _from_torchvision(theirs)
    except KeyError as error:
        raise UserError(f"{path} lacks the tensor {error}.") from error
    if theirs:
        raise UserError(f"{path} has {len(theirs)} tensors that the detector does not use, such as {min(theirs)}.")
    other_classes = len(ours["heads.0.first.0.bias"]) - OUTPUTS
    if other_classes not in (0, COCO_CLASSES - 2):
        raise UserError(
            f"{path} has {other_classes + 2} classes, and does not say which is the person. "
            f"Use weights with COCO's {COCO_CLASSES} classes, or with only background and person."
        )
    return ours, NetworkSettings(
        anchor_ratios=CROWDDET_RATIOS if is_crowddet else COCO_RATIOS,
        stages=1,
        instances=1 + ("heads.0.first.1.weight" in ours),
        refine="heads.0.refiner.weight" in ours,
        kd=0,
        crowddet_geometry=is_crowddet,
        torchvision_geometry=not is_crowddet,
        other_classes=other_classes,
    )


def load_pretrained(network: CascadeRCNN, tensors: StateDict, source: NetworkSettings, origin: object) -> None:
    """Load the weights of another network, which may have fewer stages, fewer instances or no refine module.

    An added stage or refine module starts by repeating the source's prediction, and an added instance starts by
    predicting background. `origin` names the weights in error messages.
    """
    wanted, state = network.settings, network.state_dict()
    for key in ("crowddet_geometry", "torchvision_geometry", "other_classes"):
        if getattr(wanted, key) != getattr(source, key):
            raise UserError(f"{origin} needs detector.network.{key} to be {getattr(source, key)}.")
    outputs = OUTPUTS + source.other_classes
    tensors = _match_anchors(tensors, source, wanted)
    for stage in range(source.stages, wanted.stages):
        tensors |= _copy_stage(tensors, source.stages - 1, stage)
    for stage in range(wanted.stages):
        for predictor in ("first", "refined") if source.refine else ("first",):
            for instance in range(source.instances, wanted.instances):
                name = f"heads.{stage}.{predictor}.{instance}"
                tensors |= {f"{name}.weight": torch.zeros(outputs, source.hidden)}
                tensors |= {f"{name}.bias": 5 * torch.eye(outputs)[0]}
        if wanted.refine and not source.refine:
            tensors |= _identity_refiner(tensors, f"heads.{stage}.", source.hidden)
    if mismatched := {name for name in mismatched_keys(tensors, state) if not NOT_IN_CHECKPOINTS.fullmatch(name)}:
        weightless = {"pretrained", "frozen_stride", "proposals", "sampled_proposals", "set_nms", "nms_iou", "kd"}
        theirs = ", ".join(
            f"{key}={value}" for key, value in source if key not in weightless and value != getattr(wanted, key)
        )
        raise UserError(
            f"The weights in {origin} do not fit detector.network: {len(mismatched)} tensors differ, such as "
            f"{min(mismatched)}. Those weights are for {theirs or 'another backbone'}."
        )
    network.load_state_dict(state | tensors)


def _from_crowddet(theirs: StateDict) -> StateDict:
    """Rename CrowdDet's tensors, and remove from `theirs` each one that is used."""
    _pop_prefix(theirs, "FPN.bottom_up.", "")  # the backbone again, under a second name
    ours = _pop_prefix(theirs, "resnet50.", "backbone.body.")
    ours["backbone.body.conv1.weight"] = ours["backbone.body.conv1.weight"].flip(1)  # CrowdDet's input is BGR
    layers = {
        "rpn.head.conv.0.0": "RPN.rpn_conv",
        "rpn.head.bbox_pred": "RPN.rpn_bbox_offsets",
        "heads.0.trunk.fc6": "RCNN.fc1",
        "heads.0.trunk.fc7": "RCNN.fc2",
    }
    for level in range(4):  # its levels go from coarse to fine
        layers[f"pyramid.inner_blocks.{level}.0"] = f"FPN.lateral_convs.{3 - level}"
        layers[f"pyramid.layer_blocks.{level}.0"] = f"FPN.output_convs.{3 - level}"
    predictors = {"first.0": "RCNN.pred_{}"}
    if "RCNN.pred_cls.weight" not in theirs:
        predictors = {f"first.{n}": f"RCNN.emd_pred_{{}}_{n}" for n in (0, 1)}
    if "RCNN.fc3.weight" in theirs:
        layers["heads.0.refiner"] = "RCNN.fc3"
        predictors |= {f"refined.{n}": f"RCNN.ref_pred_{{}}_{n}" for n in (0, 1)}
    for part in PARTS:
        ours |= {f"{name}.{part}": theirs.pop(f"{source}.{part}") for name, source in layers.items()}
        pairs = theirs.pop(f"RPN.rpn_cls_score.{part}")  # a softmax over two is the sigmoid of their difference
        ours[f"rpn.head.cls_logits.{part}"] = pairs[1::2] - pairs[0::2]
        for name, source in predictors.items():
            rows = (theirs.pop(f"{source.format(kind)}.{part}") for kind in ("cls", "delta"))
            ours[f"heads.0.{name}.{part}"] = _person_rows(*rows)
    return ours


def _from_torchvision(theirs: StateDict) -> StateDict:
    """Rename torchvision's tensors, and remove from `theirs` each one that is used."""
    ours = _pop_prefix(theirs, "backbone.body.", "backbone.body.")
    # The frozen norms of the COCO weights run with no epsilon. Norms that count their batches are ordinary ones.
    frozen = "backbone.body.bn1.num_batches_tracked" not in ours
    for name in [name for name in ours if frozen and name.endswith(".running_var")]:
        ours[name.replace("running_var", "weight")] *= (1 + NORM_EPSILON / ours[name].double()).sqrt().float()
    ours |= _pop_prefix(theirs, "roi_heads.box_head.", "heads.0.trunk.")
    for name, tensor in (
        _pop_prefix(theirs, "backbone.fpn.", "pyramid.") | _pop_prefix(theirs, "rpn.", "rpn.")
    ).items():
        # The released file is older than the wrappers that torchvision now puts around these layers.
        name = re.sub(r"(_blocks\.\d)\.(?=weight|bias)", r"\1.0.", name)
        ours[re.sub(r"conv\.(?=weight|bias)", "conv.0.0.", name)] = tensor
    for part in PARTS:
        rows = (theirs.pop(f"roi_heads.box_predictor.{layer}.{part}") for layer in ("cls_score", "bbox_pred"))
        ours[f"heads.0.first.0.{part}"] = _person_rows(*rows)
    return ours


def _pop_prefix(theirs: StateDict, prefix: str, new_prefix: str) -> StateDict:
    return {
        new_prefix + name.removeprefix(prefix): theirs.pop(name) for name in list(theirs) if name.startswith(prefix)
    }


def _person_rows(classes: Tensor, deltas: Tensor) -> Tensor:
    """Arrange a predictor's rows as our outputs. In both layouts, class 0 is background and class 1 is person."""
    return torch.cat([classes[:2], deltas[4:8], classes[2:]])


def _match_anchors(tensors: StateDict, source: NetworkSettings, wanted: NetworkSettings) -> StateDict:
    """Initialise each of our anchor ratios from the source's nearest one."""
    ours, theirs = (torch.tensor(one.anchor_ratios, dtype=torch.float32).log() for one in (wanted, source))
    nearest = (ours[:, None] - theirs).abs().argmin(1)
    names = [f"rpn.head.{layer}.{part}" for layer in ("cls_logits", "bbox_pred") for part in PARTS]
    return tensors | {name: tensors[name].unflatten(0, (len(theirs), -1))[nearest].flatten(0, 1) for name in names}


def _copy_stage(tensors: StateDict, last: int, stage: int) -> StateDict:
    """Copy the source's last stage, and rescale its deltas to the finer units of this stage."""
    scale = STAGES[stage].precision / STAGES[last].precision
    copies = {
        name: one.clone() for name, one in _pop_prefix(dict(tensors), f"heads.{last}.", f"heads.{stage}.").items()
    }
    for name, tensor in copies.items():
        if ".first." in name or ".refined." in name:
            tensor[2:OUTPUTS] *= scale
        elif name.endswith("refiner.weight"):
            tensor[:, -5 * REFINE_REPEATS :] /= torch.tensor([scale] * 4 + [1]).repeat(REFINE_REPEATS)
    return copies


def _identity_refiner(tensors: StateDict, head: str, hidden: int) -> StateDict:
    """Return a refine module that passes the feature on unchanged, to a copy of the first predictors."""
    identity = {
        f"{head}refiner.weight": torch.eye(hidden, hidden + 5 * REFINE_REPEATS),
        f"{head}refiner.bias": torch.zeros(hidden),
    }
    return identity | _pop_prefix(dict(tensors), f"{head}first.", f"{head}refined.")
