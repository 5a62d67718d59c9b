"""Export of a whole bundle as one folder of ONNX graphs with their card."""

import json
from pathlib import Path

from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.inference.bundle import Bundle, default_ensemble
from actorlab.inference.export.actions import export_action
from actorlab.inference.export.card import EXPORT_CARD, ExportCard, ExportedActionModel, ExportedDetector
from actorlab.inference.export.detectors import export_detector


def export_bundle(bundle: Bundle, folder: Path, video_size: tuple[int, int] | None = None) -> ExportCard:
    """Write a bundle's graphs and card to `folder`, replacing an earlier export, and return the card.

    With `video_size`, the detectors take only frames of that aspect ratio. The bundle's networks are left on the CPU.
    """
    if video_size and min(video_size) < 1:
        raise UserError(f"The video size must be a positive width and height, not {video_size}.")
    folder = folder.resolve()
    _require_replaceable(folder)
    with atomic_write(folder) as draft:
        draft.mkdir()
        action = export_action(bundle.model, draft) if bundle.model else None
        detector = export_detector(bundle.ensemble or default_ensemble(), draft, video_size)
        card = ExportCard(
            classes=tuple(bundle.classes),
            class_ids=tuple(bundle.ids.values()),
            thresholds=tuple(bundle.thresholds.values()),
            max_short_side=bundle.store.max_short_side,
            detector=detector,
            action=action,
            not_in_graphs=_not_in_graphs(bundle, detector, action),
            files=tuple(sorted(path.name for path in draft.iterdir())),
        )
        (draft / EXPORT_CARD).write_text(card.model_dump_json(indent=2), encoding="utf-8")
        _require_replaceable(folder)  # again, because minutes have passed
    return card


def _require_replaceable(folder: Path) -> None:
    """Raise a `UserError` if the folder holds anything but an earlier export."""
    present = {path.name for path in folder.iterdir()} if folder.exists() else set()
    try:
        exported = {EXPORT_CARD, *ExportCard.model_validate(json.loads((folder / EXPORT_CARD).read_bytes())).files}
    except FileNotFoundError, ValueError:
        exported = set()
    if others := present - exported:
        raise UserError(f"{folder} holds {min(others)}, which is not part of an export. Name a new or empty folder.")


def _not_in_graphs(bundle: Bundle, detector: ExportedDetector, action: ExportedActionModel | None) -> dict[str, str]:
    """Describe the steps that the user's own code must do around the graphs."""
    steps = {
        "pixels": "Decode the video, turn it upright, and crop and resize its frames.",
        "people": "Keep the detector's best max_people boxes that score above its threshold.",
    }
    if len(detector.members) > 1:
        steps["fusion"] = "Fuse the members' boxes first, by their weights and fusion_iou."
    if action:
        steps["scores"] = "Multiply each probability by its box's score, and compare that with the class's threshold."
        if len(action.looks) > 1:
            steps["looks"] = "Run the action graph on each view in looks, and average the probabilities."
        if action.bank:
            steps["bank"] = "Fill the bank input with the first stage's features of the seconds around the keyframe."
        if action.memory:
            steps["memory"] = "Fill the memory input with the action graph's own features, from a first pass."
    if bundle.rescorer:
        rules = "; ".join(map(str, bundle.rescorer.settings.rules))
        steps["rescoring"] = f"These rules are not exported, so their classes' scores differ from predict's: {rules}."
    return steps | {"tracks": "Link boxes from one keyframe to the next, if you need tracks."}
