import json
import os
import pickle

import numpy as np
import pytest
from painted import number_in, write_video
from PIL import Image

from actorlab.data.dataset import Dataset
from actorlab.data.tables import BOX


@pytest.fixture
def tubes(tmp_path):
    write_video(tmp_path / "my videos/run/café.MP4", 10, rate=10)
    write_video(tmp_path / "my videos/deep/sit/café.avi", 10, rate=25)
    return {
        "labels": ["run", "sit"],
        "gttubes": {
            "run/café": {0: [np.array([[1, 32, 48, 64, 120], [4, 32, 60, 64, 90]], np.float32)]},
            "sit/café": {np.int64(1): [np.array([[10, 0, 0, 128, 96]]), np.array([[10, 8, 8, 16, 16]])]},
        },
        "nframes": {"run/café": 10, "sit/café": 10},
        "resolution": {"run/café": (96, 128), "sit/café": (96, 128)},
        "train_videos": [["run/café"], ["sit/café"]],
        "test_videos": [["sit/café"], ["run/café"]],
    }


@pytest.fixture
def run_import(command, tmp_path):
    def run_import(content, *options, protocol=2):
        source = tmp_path / "labels.pkl"
        source.write_bytes(pickle.dumps(content, protocol))
        return command(
            "import", "tubes", source, "--videos", tmp_path / "my videos", "--out", tmp_path / "out", *options
        )

    return run_import


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_frames_become_seconds_and_pixels_fractions(tubes, run_import, tmp_path, protocol):
    assert run_import(tubes, "--split", 2, protocol=protocol).code == 0
    dataset = Dataset.load(tmp_path / "out")
    assert dataset.videos[["video", "split", "path"]].to_numpy().tolist() == [
        ["run/café", "test", "videos/run/café.MP4"],
        ["sit/café", "train", "videos/deep/sit/café.avi"],
    ]
    assert dataset.boxes.seconds.tolist() == [0, 0.3, 0.36, 0.36]
    assert dataset.boxes.loc[0, BOX].tolist() == [0.25, 0.5, 0.5, 1.25]
    assert dataset.boxes.track.tolist() == [0, 0, 0, 1]
    assert (len(dataset.keyframes), dataset.class_counts()) == (20, {"run": 2, "sit": 2})


def test_preview_draws_on_the_labelled_frame(tubes, run_import, command, tmp_path):
    run_import(tubes)
    assert command("preview", tmp_path / "out", "run/café", 0.35, "--out", tmp_path / "seen.png").code == 0
    picture = np.array(Image.open(tmp_path / "seen.png"))
    assert (picture.shape, number_in(picture)) == ((96, 128, 3), 3)
    assert picture[75, 32].tolist() == [255, 255, 0]
    assert "Nearest: 0.7, 0.8, 0.9" in command("preview", tmp_path / "out", "run/café", 7, "--out", tmp_path / "x").err
    assert "Nearest: run/café" in command("preview", tmp_path / "out", "run/cafe", 0, "--out", tmp_path / "x").err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.pop("nframes"), "nframes: Field required"),
        (lambda c: c["gttubes"]["run/café"].update({2: []}), "Unknown class id"),
        (lambda c: c["gttubes"]["run/café"][0].append(np.array([[0, 1, 1, 5, 5]])), "frame 0 of 10"),
        (lambda c: c["gttubes"]["run/café"][0].append(np.ones((3, 4))), "not the shape (3, 4)"),
        (lambda c: c["nframes"].update({"run/café": 30}), "10 frames, but 30 are labelled"),
        (lambda c: c["train_videos"][0].append("run/ghost"), "run/ghost is not in gttubes"),
        (lambda c: c.update(labels=["run", "run"]), "Two classes have one name"),
    ],
)
def test_faults_are_named_and_nothing_is_written(tubes, run_import, tmp_path, change, message):
    change(tubes)
    result = run_import(tubes)
    assert (result.code, message in result.err) == (2, True), result.err
    assert not (tmp_path / "out").exists()


def test_missing_and_ambiguous_videos(tubes, run_import, tmp_path):
    write_video(tmp_path / "my videos/run/café.mkv", 10)
    assert "could be" in run_import(tubes).err
    for path in list(tmp_path.rglob("café.*")):
        path.unlink()
    assert "A video is missing (2)" in run_import(tubes).err


def test_another_video_is_never_used_for_a_missing_one(tubes, run_import, tmp_path):
    (tmp_path / "my videos/run/café.MP4").unlink()
    result = run_import(tubes)
    assert (result.code, "run/café" in result.err) == (2, True)


def test_a_split_that_does_not_exist(tubes, run_import):
    assert "splits 1 to 2" in run_import(tubes, "--split", 3).err


def test_a_pickle_cannot_run_code(tubes, run_import, tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "only plain data" in run_import(tubes | {"extra": Intruder()}).err
    assert not (tmp_path / "ran").exists()


def test_jhmdb(command, shared, tmp_path):
    jhmdb, out = shared / "data/jhmdb", tmp_path / "data"
    options = ["--videos", jhmdb / "videos", "--out", out, "--groups", jhmdb / "groups.csv"]
    assert command("import", "tubes", jhmdb / "JHMDB-GT.pkl", *options).code == 0
    assert Dataset.load(out).videos.split.value_counts().to_dict() == {"train": 660, "test": 268}
    result = command("check", out, "--json")
    report = json.loads(result.out)
    assert (report["keyframes"], report["boxes"], len(report["classes"]), report["errors"]) == (31838, 31838, 21, [])
    assert len(report["divided_groups"]) == 24


def test_multisports(command, shared, tmp_path):
    write_video(tmp_path / "videos/v_crsi07chcV8_c004.mp4", 725)
    source = shared / "data/mmaction2/multisports_gt.pkl"
    assert command("import", "tubes", source, "--videos", tmp_path / "videos", "--out", tmp_path / "data").code == 0
    first = Dataset.load(tmp_path / "data").boxes.iloc[0]
    assert [first.seconds, first.x1, first.y1] == pytest.approx([287 / 25, 562 / 1280, 361 / 720])
    assert list(first.actions) == ["aerobic bent leg(s) jump"]
