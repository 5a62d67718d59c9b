"""Export of the action model, and of the first stage that fills its feature bank, as graphs of one keyframe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlab.inference.export.card import (
    ExportedActionModel,
    ExportedBank,
    ExportedClipGraph,
    ExportedView,
    ExportedWindow,
)
from actorlab.inference.export.graphs import PEOPLE_AXIS, TOLERANCE, GraphInputs, OnnxSession, noise_frames, write_graph
from actorlab.models.action.batches import ActionBatch, ActorIndex, CropInputs, FrameInputs
from actorlab.models.action.card import flipped_class_indices
from actorlab.models.action.model import ActionModel
from actorlab.video.clips import MAX_ASPECT_RATIO, round_to_even

CHECKED_PEOPLE, TRACED_PEOPLE = 50, 5
CHECKED_PIXELS = 2**22  # a crowd of large crops would take minutes and many gigabytes, so it is checked with fewer


def export_action(model: ActionModel, folder: Path) -> ExportedActionModel:
    """Write and check the action model's graphs in `folder`, and return their part of the card."""
    card, graph, bank = model.card, ActionGraph(model), None
    if model.first_stage:
        first_stage = _export(FeatureGraph(model.first_stage), folder / "first-stage.onnx")
        bank = ExportedBank(
            **dict(graph.windows["bank"]), threshold=card.action.bank.threshold, first_stage=first_stage
        )
    mirrored = (
        flipped_class_indices(list(card.classes), card.clip) if card.clip.test_flip else np.arange(len(card.classes))
    )
    return ExportedActionModel(
        **dict(_export(graph, folder / "action.onnx")),
        mirrored_classes=mirrored.tolist(),
        bank=bank,
        memory=graph.windows.get("memory"),
    )


class FeatureGraph(nn.Module):
    """Wraps a model for export as a graph from one keyframe's pixels to its people's features."""

    outputs: tuple[str, ...] = ("features",)

    def __init__(self, model: ActionModel) -> None:
        super().__init__()
        self.network, self.card = model.network.cpu(), model.card
        self.views = self.card.clip.test_views()[:1]

    def forward(self, inputs: GraphInputs) -> tuple[Tensor, ...]:
        """Return the features, of shape (people, width)."""
        return (self.network.pool_time_axis(self.network.encode(self.batch(inputs)).actors),)

    def batch(self, inputs: GraphInputs) -> ActionBatch:
        """Convert the graph's inputs to the network's batch."""
        pixels: CropInputs | FrameInputs
        if "boxes" in inputs:
            people = inputs["boxes"].shape[0]
            pixels = FrameInputs([inputs["frames"][None]], [nn.functional.pad(inputs["boxes"], (1, 0))])
        else:
            people = inputs["crops"].shape[0]
            pixels = CropInputs(
                torch.cat([inputs["crops"], inputs["scene"][None]]) if "scene" in inputs else inputs["crops"]
            )
        slots = torch.arange(people)
        return ActionBatch(pixels, ActorIndex(torch.zeros_like(slots), slots, torch.full((1,), people), people))

    def example(self, people: int, width: int, height: int) -> GraphInputs:
        """Make random inputs for this many people, with crops or frames of this size."""
        spec = self.card.input_spec
        frames = len(spec.clip.times(0, spec.own_slow_frames))
        if spec.whole_frames:
            corners = torch.rand(people, 2, 2, generator=torch.Generator().manual_seed(0)).sort(1).values
            return {
                "frames": noise_frames(frames, height, width),
                "boxes": (corners * torch.tensor([width, height])).flatten(1),
            }
        crops = noise_frames(people + 1, frames, height, width)
        return {"crops": crops[1:].clone()} | ({"scene": crops[0].clone()} if spec.scene else {})


class ActionGraph(FeatureGraph):
    """Wraps a model for export as a graph from one keyframe's pixels and context to its action probabilities."""

    outputs = ("probabilities", "features")

    def __init__(self, model: ActionModel) -> None:
        super().__init__(model)
        self.views, action = self.card.clip.test_views(), self.card.action
        bank, memory = action.bank, action.interaction
        self.windows: dict[str, ExportedWindow] = {}
        if action.has_bank:
            self.windows["bank"] = _window(bank.seconds, bank.people, self.card.bank_width)
        if memory.has_memory:
            self.windows["memory"] = _window(2 * memory.reach + 1, memory.people, self.network.actor_width)

    def forward(self, inputs: GraphInputs) -> tuple[Tensor, ...]:
        """Return the probabilities, of shape (people, classes), and the features, of shape (people, width)."""
        batch = self.batch(inputs)
        if "bank" in inputs:
            batch = batch._replace(bank=inputs["bank"].flatten(0, 1)[None])
        if "memory" in inputs:
            batch = batch._replace(memory=inputs["memory"][None])
        logits, features = self.network(batch)
        return self.card.objective.activate(logits)[:, : len(self.card.classes)], features

    def example(self, people: int, width: int, height: int) -> GraphInputs:
        """Make random inputs, including the bank and the memory if the model has them."""
        generator = torch.Generator().manual_seed(0)
        return super().example(people, width, height) | {
            name: torch.rand(len(window.offsets), window.people, window.width, generator=generator)
            for name, window in self.windows.items()
        }


def _export(graph: FeatureGraph, path: Path) -> ExportedClipGraph:
    card, clip, sides = graph.card, graph.card.clip, sorted({view.size for view in graph.views}, reverse=True)
    axes: dict[str, Any] = {"crops": {0: PEOPLE_AXIS}, "boxes": {0: PEOPLE_AXIS}, "frames": {1: "height", 2: "width"}}
    if card.input_spec.whole_frames:
        # PyTorch treats a side of 1 as constant, so even the coarsest feature map needs a few cells.
        side = max(sides[0], 4 * graph.network.encoder.backbone.stride)
        traced = round_to_even(side * np.array([1.6, 1.1]))
        sizes = [round_to_even(side * np.array(shape)) for side in sides for shape in ((16 / 9, 1), (1, 4 / 3), (1, 1))]
    else:
        traced, sizes = (sides[0], sides[0]), [(side, side) for side in sides]
        if len(sides) > 1:
            axes |= {"crops": {0: PEOPLE_AXIS, 2: "size", 3: "size"}, "scene": {1: "size", 2: "size"}}
    example = graph.example(TRACED_PEOPLE, *traced)
    write_graph(graph, example, axes, list(graph.outputs), path)
    return ExportedClipGraph(
        file=path.name,
        actor=card.action.actor,
        inputs=tuple(example),
        frame_offsets=clip.times(0, card.input_spec.own_slow_frames).tolist(),
        box_expansion=(clip.expand * clip.test_growth[0], clip.expand * clip.test_growth[1]),
        looks=tuple(ExportedView(size=view.size, flip=view.flip) for view in graph.views),
        max_aspect=MAX_ASPECT_RATIO,
        difference=_check(graph, OnnxSession(path), sizes),
    )


@torch.no_grad()
def _check(graph: FeatureGraph, session: OnnxSession, sizes: list[tuple[int, int]]) -> float:
    """Compare the graph with PyTorch, and return the largest difference in its first output.

    The features are compared too, because they show faults that a saturated sigmoid would hide.
    """
    card, (first, *others), largest = graph.card, sizes, 0.0
    affordable = max(2, CHECKED_PIXELS // (card.clip.frames * first[0] * first[1]))
    crowd = CHECKED_PEOPLE if card.input_spec.whole_frames else min(CHECKED_PEOPLE, affordable)
    for people, size in [(0, first), (1, first), (crowd, first), *((2, size) for size in others)]:
        inputs = graph.example(people, *size)
        outputs = session.run(inputs)
        if any(len(output) != people for output in outputs):
            raise session.mismatch(inputs, f"it gave {len(outputs[0])} rows")
        if not people:  # the PyTorch model is never run without people
            continue
        expected = graph(inputs)
        differences = _differences([torch.from_numpy(output) for output in outputs], expected)
        if not (differences <= TOLERANCE).all():
            raise session.mismatch(inputs, f"ONNX Runtime differs from PyTorch by {differences.max():.1e}")
        largest = max(largest, float(differences[0]))
    return largest


def _differences(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """Return each output's largest difference, relative to its largest value if that is above 1."""
    pairs = zip(found, expected, strict=True)
    return torch.stack([(one - other).abs().max() / other.abs().max().clamp(min=1) for one, other in pairs])


def _window(seconds: int, people: int, width: int) -> ExportedWindow:
    return ExportedWindow(offsets=tuple(second - seconds // 2 for second in range(seconds)), people=people, width=width)
