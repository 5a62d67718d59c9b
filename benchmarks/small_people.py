"""Crops against RoI features by the size of the person, on JHMDB's clips pasted into a 1080p scene.

Both models have the same frozen backbone, head and input size, and are scored on true boxes. They train on split 1's
training clips, each at one scale, and are scored on its validation clips at every scale. `ratio` is the crop model's
frame-mAP over the RoI model's at the smallest scale.
"""

import json
import tempfile
from contextlib import chdir
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pandas as pd

from actorlab.data.dataset import Dataset, PreparedDataset
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.evaluation.comparison import Bootstrap, Comparison
from actorlab.evaluation.predictions import Predictions
from actorlab.models.action.card import ModelCard
from actorlab.pipeline.scoring import make_bootstrap, make_evaluator, predict_split
from actorlab.pipeline.session import Session
from actorlab.video.store import open_stored
from benchmarks.harness import cpu_name, measure_command, real_data

SCENE = np.array([1920, 1080])
CLIP_HEIGHTS = 120, 240, 480, 960  # JHMDB's own is 240
FRAME_SECONDS = Fraction(2, 5)  # between the two frames of a clip, of which the second is the keyframe
SHARED = (
    "action.backbone={kind: frames, name: facebook/dinov2-small, frozen_stages: all}",
    *("action.zero_shot=false", "action.moments=false", "clip.frames=2", "clip.stride=12", "clip.size=224"),
    *("propose.boxes=truth", "train.final=true"),
)
MODELS = {"roi": ("action.actor=roi", "clip.expand=1"), "crop": ("action.actor=crop", "clip.expand=1.5")}


def prepare_jhmdb(workspace: Path) -> PreparedDataset:
    """Import and prepare JHMDB's split 1 in a new workspace."""
    jhmdb = real_data("jhmdb")
    measure_command("actorlab", "init", workspace, "--recipe", "jhmdb-cpu")
    files = "--videos", jhmdb / "videos", "--groups", jhmdb / "groups.csv", "--out", workspace / "data"
    measure_command("actorlab", "import", "tubes", jhmdb / "JHMDB-GT.pkl", "--split", 1, *files)
    return Session(root=workspace).prepared()


def write_scenes(jhmdb: PreparedDataset, folder: Path) -> None:
    """Write a dataset of each clip's middle, pasted at a random place on an enlarged frame of PETS 2009."""
    with av.open(real_data("pets2009") / "S2L1.avi") as pets:
        background = cv2.resize(next(pets.decode(video=0)).to_ndarray(format="rgb24"), SCENE)
    middles = jhmdb.dataset.boxes.groupby("video").nth(12).merge(jhmdb.dataset.videos.query("split != 'test'"))
    rng, rows = np.random.default_rng(0), []
    for number, row in enumerate(middles.to_dict("records")):
        clip = list(
            open_stored(jhmdb.entries[row["video"]]).rgb_frames(row["seconds"] - np.array([FRAME_SECONDS, 0], float))
        )
        is_held_out = row["split"] == "val"
        for height in CLIP_HEIGHTS if is_held_out else [CLIP_HEIGHTS[number % len(CLIP_HEIGHTS)]]:
            size = np.array([height * 4 // 3, height])
            left, top = corner = rng.integers(SCENE - size)
            scenes = np.stack([background] * len(clip))
            scenes[:, top : top + size[1], left : left + size[0]] = [cv2.resize(frame, size) for frame in clip]
            name = f"{height}-{number}"
            _write_video(scenes, folder / f"{name}.mp4")
            box = (np.reshape([row[key] for key in BOX], (2, 2)) * size + corner) / SCENE
            own = {"video": name, "path": f"{name}.mp4", "split": "test" if is_held_out else "train"}
            rows.append(row | own | dict(zip(BOX, box.ravel(), strict=True)))
    table = pd.DataFrame(rows).assign(seconds=float(FRAME_SECONDS), width=SCENE[0], height=SCENE[1])
    Dataset(jhmdb.dataset.manifest, table, table[KEYFRAME], table).save(folder)


def _write_video(frames: np.ndarray, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w") as video:
        options = {"preset": "ultrafast", "crf": "18"}
        stream = video.add_stream("libx264", 1 / FRAME_SECONDS, options, width=SCENE[0], height=SCENE[1])
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())


def train_and_predict(settings: tuple[str, ...]) -> tuple[Predictions, Bootstrap]:
    """Train a model in the current workspace, and return its predictions on the held-out scenes."""
    measure_command("actorlab", "train-action", *settings)
    session = Session([*settings, "split=test"])
    model = session.model_folder()
    predictions, _ = predict_split(session, make_evaluator(session, ModelCard.load(model)), model, None)
    return predictions, make_bootstrap(session, predictions.truth)


def compare_at(height: int, roi: Predictions, crop: Predictions, bootstrap: Bootstrap) -> dict[str, object]:
    """Return both frame-mAPs and their difference at one scale, each with its 95% margin, by resampling films."""

    def at_this_scale(table: pd.DataFrame) -> np.ndarray:
        return table.video.str.startswith(f"{height}-").to_numpy()

    roi, crop = (one.subset(at_this_scale(one.truth.boxes), at_this_scale(one.people)) for one in (roi, crop))
    comparison, boxes = Comparison(roi, crop, bootstrap), crop.truth.boxes
    figures = {
        name: (one.metrics.map, bootstrap.margin(one.matches.reweighted(bootstrap.weights).mean(axis=1)))
        for name, one in {"roi": roi, "crop": crop}.items()
    } | {"gain": (comparison.gain, comparison.margin())}
    median_height = round((boxes.y2 - boxes.y1).median() * SCENE[1])
    return {"box_height": median_height} | {name: np.round(pair, 3).tolist() for name, pair in figures.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as workspace, chdir(workspace):
        measure_command("actorlab", "init", ".")
        write_scenes(prepare_jhmdb(Path(source)), Path("data"))
        (roi, bootstrap), (crop, _) = (train_and_predict((*SHARED, *own)) for own in MODELS.values())
    scales = [compare_at(height, roi, crop, bootstrap) for height in CLIP_HEIGHTS]
    ratio = round(scales[0]["crop"][0] / scales[0]["roi"][0], 2)
    print(json.dumps({"name": "small_people", "ratio": ratio, "scales": scales, "cpu": cpu_name()}))


if __name__ == "__main__":
    main()
