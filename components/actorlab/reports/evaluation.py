"""The report of `evaluate`: `metrics.json` and an HTML page."""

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

EXAMPLES, IMAGE_SIDE = 4, 400
CAPTIONS = {
    "false_actions": "{action} scores {score:.2f}, but is not this person's action",
    "missed_actions": "{action} is this person's action, but scores only {score:.2f}",
    "false_boxes": "{action} scores {score:.2f} on a box that matches nobody",
    "missed_people": "This person, labelled {action}, was not detected",
}


def write_evaluation_report(
    folder: Path,
    predictions: Predictions,
    bootstrap: Bootstrap,
    method: dict[str, object],
    entries: Mapping[str, StoragePath],
) -> None:
    """Create `folder` with the report on a model's predictions.

    `method` says how they were made: the protocol, the split, the boxes and the model. `entries` has each video's place
    in the clip store.
    """
    scores, matches, errors = predictions.metrics, predictions.matches, ErrorAnalysis(predictions)
    resampled, left_out = matches.reweighted(bootstrap.weights), predictions.truth.manifest.left_out
    thresholds = matches.thresholds() if method["split"] == "val" else {}
    metrics = scores.as_json() | method
    metrics |= {
        "interval": _interval(scores.map, bootstrap.margin(resampled.mean(axis=1))),
        "thresholds": thresholds,
        "lost_to": errors.map_losses(),
        "by_size": predictions.by_size(),
        "by_crowd": predictions.by_crowd(),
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
            for name, margin in bootstrap.margins(resampled, matches.true_counts).items()
        },
        curves={name: precision_curve(matches, name) for name in scores.per_class},
        by_video=[
            (video, matches.true_counts.loc[video].sum(), ap) for video, ap in matches.by_video().sort_values().items()
        ],
        mistakes={
            kind: _examples(rows, CAPTIONS[kind], predictions.truth.boxes, entries)
            for kind, rows in errors.mistakes(thresholds)._asdict().items()
        },
        cautions=left_out_notes(left_out),
        **metrics,
    )


def write_unscored_report(folder: Path, protocol: str, model: str) -> None:
    """Create `folder` with the report on a model that has no validation score, as it was trained on those videos."""
    _save(folder, {"map": None, "per_class": {}, "protocol": protocol, "split": "val", "model": model})
    write_page(folder, "unscored.html", cautions=[], model=model)


def _save(folder: Path, metrics: dict[str, object]) -> None:
    folder.mkdir()
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")


def _interval(ap: float, margin: float | None) -> list[float] | None:
    return None if margin is None else [max(0.0, ap - margin), min(1.0, ap + margin)]


def _examples(
    mistakes: pd.DataFrame, caption: str, truth: pd.DataFrame, entries: Mapping[str, StoragePath]
) -> list[tuple[str, str]]:
    """Return captions and JPEGs that show each mistake in red among the true boxes."""
    worst, pictures = mistakes.drop_duplicates(KEYFRAME), []
    for video, seconds in spread_over_videos(worst, EXAMPLES):
        true, wrong = (rows[(rows.video == video) & (rows.seconds == seconds)] for rows in (truth, worst))
        boxes = pd.concat([true.assign(colour="white"), wrong.assign(colour="red")])
        words = f"{caption.format(**wrong.iloc[0])}.\n{video}, {round(seconds, 2):g} s"
        pictures.append((words, thumbnail(entries[video], seconds, boxes, IMAGE_SIDE, wrong[BOX].to_numpy(float)[0])))
    return pictures
