"""The report of `propose` on each detector and on their fusion: `metrics.json` and an HTML page."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.paths import StoragePath
from actorlab.data.profile import left_out_notes
from actorlab.data.tables import KEYFRAME
from actorlab.evaluation.detections import DetectionMetrics
from actorlab.reports.drawing import spread_over_videos, thumbnail
from actorlab.reports.pages import svg_points, write_page

WORST_FRAMES, IMAGE_SIDE = 4, 640
COLOURS = {"found": "lime", "missed": "red", "false": "yellow", "ignored": "white"}


def write_detection_report(
    folder: Path,
    fusion: DetectionMetrics,
    members: Mapping[str, DetectionMetrics],
    entries: Mapping[str, StoragePath],
    split: str,
) -> None:
    """Create `folder` with the report. `entries` has each video's place in the clip store."""
    truth = fusion.matches.truth
    method = {"protocol": "crowdhuman", "split": split, "keyframes": len(truth.keyframes), "people": len(truth.boxes)}
    metrics = fusion.details | method | {"members": {name: one.details for name, one in members.items()}}
    shown = {"Fused ensemble": fusion, **members} if len(members) > 1 else members
    detectors = {name: {"metrics": one.details, "worst": _worst_frames(one, entries)} for name, one in shown.items()}
    folder.mkdir()
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    cautions = left_out_notes(truth.manifest.left_out)
    curves = {name: _curves(one) for name, one in shown.items()}
    lines = {
        kind: [(name, pair[n]) for name, pair in curves.items()]
        for n, kind in enumerate(("precision_curves", "miss_curves"))
    }
    write_page(folder, "detection.html", **lines, detectors=detectors, colours=COLOURS, cautions=cautions, **metrics)


def _curves(metrics: DetectionMetrics) -> tuple[str, str]:
    """Return the precision-recall curve, and miss rate over false positives per image (log scale, 0.01 to 10)."""
    curve = metrics.matches.curve()
    log_fppi = (np.log10(curve.fppi.clip(0.01)) + 2) / 3
    shown = curve.fppi <= 10
    return svg_points(curve.recall, 1 - curve.precision), svg_points(log_fppi[shown], curve.recall[shown])


def _worst_frames(metrics: DetectionMetrics, entries: Mapping[str, StoragePath]) -> list[tuple[str, str]]:
    """Return the captions and JPEGs of the keyframes with the most misses and false positives."""
    matches, truth = metrics.matches, metrics.matches.truth
    kept = matches.detections[matches.detections.counted & (matches.detections.score > metrics.threshold)]
    missed, false = truth.boxes[matches.matched_score <= metrics.threshold], kept[~kept.is_tp]
    kinds = {"ignored": truth.ignored, "found": kept[kept.is_tp], "false": false, "missed": missed}
    worst = pd.concat([missed[KEYFRAME], false[KEYFRAME]]).value_counts().reset_index()
    pictures = []
    for video, seconds in spread_over_videos(worst, WORST_FRAMES):
        here = {kind: rows[(rows.seconds == seconds) & (rows.video == video)] for kind, rows in kinds.items()}
        boxes = pd.concat([rows.assign(colour=COLOURS[kind]) for kind, rows in here.items()])
        caption = f"{video}, {seconds:g} s: {len(here['missed'])} missed, {len(here['false'])} false positives"
        pictures.append((caption, thumbnail(entries[video], seconds, boxes, IMAGE_SIDE)))
    return pictures
