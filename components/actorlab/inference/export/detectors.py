"""Export of each detector of an ensemble as a graph of one frame."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlab.core.errors import UserError
from actorlab.inference.export.card import ExportedDetector, ExportedMember
from actorlab.inference.export.graphs import TOLERANCE, GraphInputs, OnnxSession, noise_frames, write_graph
from actorlab.models.detection.detector import (
    MIN_SCORE,
    CrowdDetector,
    HubDetector,
    PersonDetector,
    to_fractional_boxes,
)
from actorlab.models.detection.ensemble import Ensemble
from actorlab.video.clips import round_to_even, scaled_size

KEEP_ALL, KEEP_NONE = -1.0, 1.0  # as min_score; a trained detector sees nobody in noise, so the check takes every box
# Of two boxes with almost equal scores, non-maximum suppression may keep either.
UNMATCHED_SHARE = 0.05

log = logging.getLogger(__name__)


def export_detector(ensemble: Ensemble, folder: Path, video_size: tuple[int, int] | None) -> ExportedDetector:
    """Write and check a graph for each member in `folder`, and return their part of the card."""
    card = ensemble.card
    members = {
        name: _export(ensemble.detectors[name], member.weight, folder / f"detector-{name}.onnx", video_size)
        for name, member in card.members.items()
    }
    return ExportedDetector(
        members=members,
        min_score=MIN_SCORE,
        fusion_iou=card.fusion_iou,
        threshold=card.threshold,
        max_people=card.max_people,
    )


class CascadeGraph(nn.Module):
    """Wraps a Cascade R-CNN for export."""

    def __init__(self, detector: CrowdDetector) -> None:
        super().__init__()
        self.network, pictures = detector.network.cpu(), detector.card.pictures
        self.sizing: dict[str, Any] = {"short_side": pictures.test_short_side, "max_long_side": pictures.max_long_side}

    def forward(self, inputs: GraphInputs) -> Tensor:
        """Map a uint8 (height, width, 3) frame to (people, 5): each box as fractions, and its score."""
        (pixels,) = self.network.detect(inputs["picture"][None], inputs["min_score"])
        return to_fractional_boxes(pixels, *inputs["picture"].shape[:2])

    def reference(self, inputs: GraphInputs) -> Tensor:
        """Return the result that the exported graph must match."""
        return self(inputs)


class HubGraph(nn.Module):
    """Wraps a transformers detector for export, together with its processor's rescaling and normalisation."""

    def __init__(self, detector: HubDetector) -> None:
        super().__init__()
        self.model, self._detector = detector.model.to("cpu", memory_format=torch.contiguous_format), detector
        self.sizing = _hub_sizing(detector.size)

    def forward(self, inputs: GraphInputs) -> Tensor:
        """Map a uint8 (height, width, 3) frame to (people, 5): each box as fractions, and its score."""
        processor, pixels = self._detector.processor, inputs["picture"][None].float()
        if processor.do_rescale:
            pixels = pixels * processor.rescale_factor
        if processor.do_normalize:
            pixels = (pixels - torch.tensor(processor.image_mean)) / torch.tensor(processor.image_std)
        return self._detector.postprocess(self.model(pixel_values=pixels.permute(0, 3, 1, 2)), inputs["min_score"])[0]

    def reference(self, inputs: GraphInputs) -> Tensor:
        """Return the result that the exported graph must match.

        It uses the real processor, which cannot be traced, so that the check notices any step that the graph lacks.
        """
        prepared = self._detector.processor(
            images=[inputs["picture"].numpy()], return_tensors="pt", input_data_format="channels_last", do_resize=False
        )
        return self._detector.postprocess(self.model(**prepared), inputs["min_score"])[0]


def _export(detector: PersonDetector, weight: float, path: Path, video_size: tuple[int, int] | None) -> ExportedMember:
    assert isinstance(detector, CrowdDetector | HubDetector)
    graph = CascadeGraph(detector) if isinstance(detector, CrowdDetector) else HubGraph(detector)
    sizing = graph.sizing
    if video_size and "size" not in sizing:
        sizing = {"size": round_to_even(scaled_size(*video_size, sizing["short_side"], sizing["max_long_side"]))}
    if traced := sizing.get("size"):
        axes, sizes = {}, [traced]
    else:
        # PyTorch treats a side of 1 as constant, so even the coarsest feature map needs a few cells.
        side = sizing["short_side"]
        axes, traced = {"picture": {0: "height", 1: "width"}}, round_to_even(max(side, 256) * np.array([1.6, 1.1]))
        sizes = [round_to_even(side * np.array(shape)) for shape in ((16 / 9, 1), (1, 4 / 3))]
    write_graph(graph, _example(traced, MIN_SCORE), axes, ["people"], path)
    return ExportedMember(file=path.name, weight=weight, **sizing, difference=_check(graph, OnnxSession(path), sizes))


@torch.no_grad()
def _check(graph: CascadeGraph | HubGraph, session: OnnxSession, sizes: list[tuple[int, int]]) -> float:
    """Compare the graph with PyTorch, and return the largest difference in a matched box's coordinates or score."""
    if len(session.run(inputs := _example(sizes[0], KEEP_NONE))[0]):
        raise session.mismatch(inputs, "it found people above a score of 1")
    largest = 0.0
    for size in sizes:
        inputs = _example(size, KEEP_ALL)
        (found,), expected = session.run(inputs), graph.reference(inputs)
        distances = torch.cdist(torch.from_numpy(found), expected, p=torch.inf).numpy()
        nearest = np.concatenate([distances.min(axis, initial=np.inf) for axis in (0, 1)])
        matched = nearest[nearest <= TOLERANCE]
        unmatched = f"{len(nearest) - len(matched)} of the {len(nearest)} boxes of ONNX Runtime and PyTorch differ"
        if len(matched) < (1 - UNMATCHED_SHARE) * len(nearest):
            raise session.mismatch(inputs, unmatched)
        if len(matched) < len(nearest):
            log.info("On a test image of noise, %s. That is expected where scores almost tie.", unmatched)
        largest = max(largest, float(matched.max(initial=0)))
    return largest


def _example(size: tuple[int, int], min_score: float) -> GraphInputs:
    width, height = size
    return {"picture": noise_frames(height, width), "min_score": torch.tensor(min_score)}


def _hub_sizing(size: dict[str, int]) -> dict[str, Any]:
    if size.keys() == {"width", "height"}:
        return {"size": (size["width"], size["height"])}
    if size.keys() == {"shortest_edge", "longest_edge"}:
        return {"short_side": size["shortest_edge"], "max_long_side": size["longest_edge"]}
    raise UserError(f"Cannot export a detector that resizes pictures to {size}. Give that member a short_side.")
