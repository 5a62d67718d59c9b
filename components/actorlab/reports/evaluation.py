"""What `evaluate` leaves behind: figures for scripts, and a page for people."""

import json
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from actorlab.core.paths import StoragePath
from actorlab.data.profile import left_out_notes
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.evaluation.comparison import Bootstrap
from actorlab.evaluation.error_analysis import ErrorAnalysis
from actorlab.evaluation.predictions import Predictions
from actorlab.reports.drawing import spread_over_videos, thumbnail
from actorlab.reports.pages import precision_curve, write_page

EXAMPLES, PICTURE_SIDE = 4, 400
CAPTIONS = {
    "invented": "{action} scores {score:.2f}, and is wrong",
    "overlooked": "{action} scores only {score:.2f}",
    "false_boxes": "{action} scores {score:.2f} on this box",
    "missed": "{action} has no box",
}


def write_evaluation_report(
    folder: Path,
    answers: Predictions,
    bootstrap: Bootstrap,
    method: dict[str, object],
    entries: Mapping[str, StoragePath],
) -> None:
    """`method` says how the figures were made: the protocol, the split, the boxes and the model."""
    scores, outcomes, diagnosis = answers.metrics, answers.matches, ErrorAnalysis(answers)
    resampled, left_out = outcomes.reweighted(bootstrap.weights), answers.truth.manifest.left_out
    thresholds = outcomes.thresholds() if method["split"] == "val" else {}
    metrics = scores.as_json() | method
    metrics |= {
        "interval": _interval(scores.map, bootstrap.margin(resampled.mean(axis=1))),
        "thresholds": thresholds,
        "lost_to": diagnosis.losses(),
        "by_size": answers.by_size(),
        "by_crowd": answers.by_crowd(),
        "left_out": left_out,
    }
    _save(folder, metrics)
    write_page(
        folder,
        "evaluation.html",
        scores=scores,
        units=bootstrap.units,
        intervals={
            name: _interval(scores.per_class[name], margin)
            for name, margin in bootstrap.margins(resampled, outcomes.truths).items()
        },
        curves={name: precision_curve(outcomes, name) for name in scores.per_class},
        by_video=[
            (video, outcomes.truths.loc[video].sum(), ap) for video, ap in outcomes.by_video().sort_values().items()
        ],
        mistakes={
            kind: _pictures(rows, CAPTIONS[kind], answers.truth.boxes, entries)
            for kind, rows in diagnosis.mistakes(thresholds)._asdict().items()
        },
        cautions=left_out_notes(left_out),
        **metrics,
    )


def write_unscored_report(folder: Path, protocol: str, model: str) -> None:
    _save(folder, {"map": None, "per_class": {}, "protocol": protocol, "split": "val", "model": model})
    write_page(folder, "unscored.html", cautions=[], model=model)


def _save(folder: Path, metrics: dict[str, object]) -> None:
    folder.mkdir()
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")


def _interval(ap: float, margin: float | None) -> list[float] | None:
    return None if margin is None else [max(0.0, ap - margin), min(1.0, ap + margin)]


def _pictures(
    mistakes: pd.DataFrame, caption: str, truth: pd.DataFrame, entries: Mapping[str, StoragePath]
) -> list[tuple[str, str]]:
    """Captions and JPEGs, with the mistake in red among the true boxes."""
    worst, pictures = mistakes.drop_duplicates(KEYFRAME), []
    for video, seconds in spread_over_videos(worst, EXAMPLES):
        true, wrong = (rows[(rows.video == video) & (rows.seconds == seconds)] for rows in (truth, worst))
        boxes = pd.concat([true.assign(colour="white"), wrong.assign(colour="red")])
        words = f"{caption.format(**wrong.iloc[0])}.\n{video}, {round(seconds, 2):g} s"
        pictures.append((words, thumbnail(entries[video], seconds, boxes, PICTURE_SIDE, wrong[BOX].to_numpy(float)[0])))
    return pictures
