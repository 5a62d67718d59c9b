"""What `propose` says about its members and their fusion: figures for scripts, and a page for people."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from actorlab.core.paths import StoragePath
from actorlab.data.profile import left_out_notes
from actorlab.data.tables import KEYFRAME
from actorlab.evaluation.detections import DetectionMetrics
from actorlab.reports.drawing import spread_over_videos, thumbnail
from actorlab.reports.pages import svg_points, write_page

WORST_FRAMES, PICTURE_SIDE = 4, 640
COLOURS = {"found": "lime", "missed": "red", "false": "yellow", "ignored": "white"}


class Entry(NamedTuple):
    figures: dict[str, object]
    worst: list[tuple[str, str]]  # captions and JPEGs


def write_detection_report(
    folder: Path,
    fusion: DetectionMetrics,
    members: Mapping[str, DetectionMetrics],
    entries: Mapping[str, StoragePath],
    split: str,
) -> None:
    truth = fusion.matches.truth
    method = {"protocol": "crowdhuman", "split": split, "keyframes": len(truth.keyframes), "people": len(truth.boxes)}
    metrics = fusion.details | method | {"members": {name: one.details for name, one in members.items()}}
    shown = {"All, fused": fusion, **members} if len(members) > 1 else members
    detectors = {name: Entry(one.details, _worst_frames(one, entries)) for name, one in shown.items()}
    folder.mkdir()
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    cautions = left_out_notes(truth.manifest.left_out)
    curves = {name: _curves(one) for name, one in shown.items()}
    lines = {
        kind: [(name, pair[n]) for name, pair in curves.items()]
        for n, kind in enumerate(("precision_curves", "miss_curves"))
    }
    write_page(folder, "detection.html", **lines, detectors=detectors, colours=COLOURS, cautions=cautions, **metrics)


def _curves(assessment: DetectionMetrics) -> tuple[str, str]:
    """Precision by recall; and the miss rate by false positives per picture, from 0.01 to 10 on a log scale."""
    curve = assessment.matches.curve()
    false_alarms = (np.log10(curve.fppi.clip(0.01)) + 2) / 3
    shown = curve.fppi <= 10
    return svg_points(curve.recall, 1 - curve.precision), svg_points(false_alarms[shown], curve.recall[shown])


def _worst_frames(assessment: DetectionMetrics, entries: Mapping[str, StoragePath]) -> list[tuple[str, str]]:
    """Those with the most people missed and invented."""
    verdict, truth = assessment.matches, assessment.matches.truth
    kept = verdict.detections[verdict.detections.counted & (verdict.detections.score > assessment.threshold)]
    missed, false = truth.boxes[verdict.found_at <= assessment.threshold], kept[~kept.right]
    kinds = {"ignored": truth.ignored, "found": kept[kept.right], "false": false, "missed": missed}
    worst = pd.concat([missed[KEYFRAME], false[KEYFRAME]]).value_counts().reset_index()
    pictures = []
    for video, seconds in spread_over_videos(worst, WORST_FRAMES):
        here = {kind: rows[(rows.seconds == seconds) & (rows.video == video)] for kind, rows in kinds.items()}
        boxes = pd.concat([rows.assign(colour=COLOURS[kind]) for kind, rows in here.items()])
        caption = f"{video}, {seconds:g} s: {len(here['missed'])} missed, {len(here['false'])} false"
        pictures.append((caption, thumbnail(entries[video], seconds, boxes, PICTURE_SIDE)))
    return pictures
