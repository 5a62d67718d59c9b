"""The files that `actorlab predict` writes."""

import json
import os
import shutil
from dataclasses import replace

import av
import numpy as np
import pandas as pd
import pytest
from painted import damage, write_video
from tiny import save_random_action_model

import actorlab
from actorlab.data.dataset import Dataset
from actorlab.data.sample import CLASSES
from actorlab.data.tables import BOX
from actorlab.inference.bundle import ClassesCard, make_bundle


@pytest.fixture
def video(small_sample):
    return small_sample / "videos/test-00.mkv"


def test_names_stay_text_and_a_bad_file_does_not_stop_the_others(command, bundle, video, tmp_path):
    good = shutil.copy(video, tmp_path / "@hall, east.mkv")
    (tmp_path / "bad.mp4").write_text("not a video")
    (tmp_path / "cut.mkv").write_bytes(video.read_bytes()[:900])
    result = command("predict", bundle, tmp_path, tmp_path / "gone.mp4", "--out", tmp_path / "out", "--render")
    assert (result.code, [name in result.err for name in ("bad.mp4", "cut.mkv", "gone.mp4")]) == (2, [True] * 3)
    written, segments = (pd.read_csv(tmp_path / f"out/{name}.csv") for name in ("predictions", "segments"))
    assert (len(written), set(written.video), written.action[0]) == (6 * 21, {"'@hall, east"}, "'=1+1")
    assert written.score.tolist() == pytest.approx(actorlab.load(bundle).predict(good).score.tolist())
    assert list(segments) == ["video", "track", "action", "start", "end", "score"]
    assert (set(segments.video), set(segments.action)) == ({"'@hall, east"}, {"'=1+1", "<b>sit</b>"})
    assert (segments.start.min(), segments.end.max()) == (0, 5.5)
    files = {path.relative_to(tmp_path / "out").as_posix() for path in (tmp_path / "out").rglob("*")}
    assert files == {"predictions.csv", "segments.csv", "rendered", "rendered/@hall, east.mp4"}


def test_earlier_results_outlive_a_run_that_reads_nothing(command, bundle, tmp_path):
    (tmp_path / "predictions.csv").write_text("earlier")
    assert "nothing was written" in command("predict", bundle, tmp_path / "gone.mp4", "--out", tmp_path).err
    assert (tmp_path / "predictions.csv").read_text() == "earlier"


def test_a_video_is_never_rendered_over_itself(command, bundle, tmp_path):
    video = write_video(tmp_path / "rendered/hall.mp4", 3)
    assert "would be written over" in command("predict", bundle, video, "--out", tmp_path, "--render").err


def test_ava_files_score_as_the_labels_own_ids_and_times(command, bundle, video, small_sample, tmp_path):
    options = "--boxes", small_sample, "--ava", "--time-offset", 899.5
    assert command("predict", bundle, video, "--out", tmp_path, *options).code == 0
    rows = pd.read_csv(tmp_path / "ava.csv", header=None, dtype={1: str})
    assert (rows[0][0], rows[1][0], rows[6][:4].tolist()) == ("test-00", "0900", [1, 2, 40, 3])
    rows[rows[6] == 40].assign(**{"7": 0}).drop(columns=7).to_csv(tmp_path / "truth.csv", header=False, index=False)
    files = "--truth", tmp_path / "truth.csv", "--pred", tmp_path / "ava.csv", "--labels", tmp_path / "labels.pbtxt"
    assert json.loads(command("score", "--protocol", "ava", *files, "--json").out)["per_class"] == {"jump": 1}


@pytest.mark.parametrize("multi_label", [True, False])
def test_cvat_files_import_again(command, prepared, video, small_sample, tmp_path, multi_label):
    classes = ("=1+1", '<b>"sit"</b>', *CLASSES[2:])
    model = save_random_action_model(prepared, tmp_path / "model", classes=classes, multi_label=multi_label)
    people = prepared.dataset.boxes.query("video == 'test-00'")
    medians = actorlab.load(model).predict(video, boxes=people).groupby("action").score.median()
    make_bundle(model, None, tmp_path / "bundle", None, ClassesCard(thresholds=medians.to_dict()))
    assert (
        command("predict", tmp_path / "bundle", video, "--out", tmp_path, "--boxes", small_sample, "--cvat").code == 0
    )
    options = "--videos", video.parent, "--out", tmp_path / "again", "--interval", 0
    assert (result := command("import", "cvat", tmp_path / "cvat/test-00.xml", *options)).code == 0, result.err
    again = Dataset.load(tmp_path / "again")
    assert (again.classes, again.manifest.multi_label) == (list(classes), multi_label)
    for prediction in actorlab.load(tmp_path / "bundle").stream(video, boxes=people):
        here = again.boxes[again.boxes.seconds == prediction.seconds]
        order = np.abs(prediction.boxes[:, None] - here[BOX].to_numpy()).sum(axis=2).argmin(axis=1)
        assert here[BOX].to_numpy()[order] == pytest.approx(prediction.boxes, abs=1e-4)
        assert (len(here), again.action_matrix()[here.index[order]].tolist()) == (len(order), prediction.doing.tolist())


def test_a_rendered_video_keeps_its_times_and_shows_the_boxes(command, bundle, video, small_sample, prepared, tmp_path):
    assert command("predict", bundle, video, "--out", tmp_path, "--boxes", small_sample, "--render").code == 0
    with av.open(tmp_path / "rendered/test-00.mp4") as container:
        frames = {round(frame.time, 3): frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)}
    assert (list(frames), frames[0].shape) == ([n / 10 for n in range(60)], (480, 640, 3))
    for person in prepared.dataset.boxes.query("video == 'test-00' and seconds == 2.5").itertuples():
        # No figure is drawn in the corner of its box, and the ground is dark.
        x, y = round(person.x1 * 639), round(person.y2 * 479)
        assert frames[2.5][y - 4 : y, x : x + 2].mean(axis=(0, 1)).max() > 150


@pytest.mark.slow
def test_ray_data_gives_the_same_files_and_names_the_bad_video(
    command, bundle, small_sample, forking, monkeypatch, tmp_path
):
    for name, value in forking.items():
        monkeypatch.setenv(name, value)
    videos = shutil.copytree(small_sample / "videos", tmp_path / "videos")
    (videos / "train-03.mkv").write_text("not a video")
    for where in ("cluster", "no-cluster"):
        result = command("predict", bundle, videos, "--out", tmp_path / where, f"--{where}")
        assert (result.code, "train-03.mkv" in result.err, "7 of 8" in result.out) == (2, True, True)
    here, there = (pd.read_csv(tmp_path / where / "predictions.csv") for where in ("no-cluster", "cluster"))
    pd.testing.assert_frame_equal(here.drop(columns="track"), there.drop(columns="track"), atol=1e-5)


def test_a_name_that_is_not_utf_8(command, bundle, video, tmp_path):
    odd = shutil.copy(video, tmp_path / os.fsdecode(b"caf\xe9.mkv"))
    assert command("predict", bundle, odd, "--out", tmp_path, "--cvat").code == 0
    assert set(pd.read_csv(tmp_path / "predictions.csv").video) == {"caf%e9"}


def test_keyframes_past_one_videos_end_fail_only_that_video(command, bundle, small_sample, tmp_path):
    dataset = Dataset.load(folder := shutil.copytree(small_sample, tmp_path / "data"))
    keyframes = pd.DataFrame({"video": ["test-00", "test-00", "test-01"], "seconds": [6, 6.0005, 7]})
    replace(dataset, keyframes=keyframes).save(folder)
    result = command("predict", bundle, *folder.glob("videos/test-*"), "--out", tmp_path, "--keyframes", folder)
    assert (result.code, "test-01.mkv: it lasts 6 s" in result.err) == (2, True)
    assert set(pd.read_csv(tmp_path / "predictions.csv").seconds) == {6, 6.0005}


@pytest.mark.parametrize("options", [["--render", "--cvat"], ["--stored"]])
def test_nothing_is_predicted_where_there_are_no_pictures(command, bundle, tmp_path, options):
    """The frames from 2 to 3 s are damaged, and at 4.2 s the clock jumps by a year."""
    millis = [100 * n + 31_536_000_000 * (n >= 42) for n in range(55)]
    video = damage(write_video(tmp_path / "hall.mkv", 55, rate=10, millis=millis, options={"g": "10", "bf": "0"}), 20)
    result = command("predict", bundle, video, "--out", tmp_path, *options)
    assert result.code == 0, result.err
    assert f"Left out {video} from 2 to 3 s: the picture is damaged." in result.err
    assert "from 4.2 to 31536004.2 s: no frames were recorded." in result.err
    rows, segments = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("predictions", "segments"))
    assert rows.seconds.unique().tolist() == [0, 1, 3, 4, 31_536_005]
    assert (segments.groupby(segments.start // 3).end.max().tolist()) == [1.5, 4.2, 31_536_005.5]
    assert (segments.start[segments.start > 1].min(), (segments.end - segments.start).max() <= 1.5) == (3, True)
    assert set(rows.track[rows.seconds < 5]).isdisjoint(rows.track[rows.seconds > 5])
    if "--render" in options:
        with av.open(tmp_path / "rendered/hall.mp4") as container:
            brightest = {round(frame.time, 3): frame.to_ndarray(format="gray").max() for frame in container.decode()}
        assert (len(brightest), [seconds for seconds, value in brightest.items() if value < 20]) == (47, [2, 4.2])


def test_a_folder_gives_every_kind_of_recording_and_names_the_other_files(command, bundle, tmp_path):
    for name, codec in {"a.mxf": "mpeg2video", "b.ASF": "wmv2", "c.vob": "mpeg2video", "d/e.h264": "libx264"}.items():
        write_video(tmp_path / name, 3, codec=codec)
    for name in ("d/camera.bin", "notes.txt", ".hidden", "predictions.csv"):
        (tmp_path / name).write_text("something else")
    result = command("predict", bundle, tmp_path, "--out", tmp_path)
    assert (result.code, set(pd.read_csv(tmp_path / "predictions.csv").video)) == (0, {"a", "b", "c", "d/e"})
    assert [line.strip() for line in result.err.splitlines() if line.startswith("  ")] == ["d/camera.bin", "notes.txt"]


def test_boxes_come_from_a_dataset_for_the_original_of_its_copy(command, bundle, video, small_sample, tmp_path):
    original = shutil.copy(video, tmp_path / "renamed.mkv")
    assert command("predict", bundle, original, "--out", tmp_path, "--boxes", small_sample).code == 0
    rows, people = pd.read_csv(tmp_path / "predictions.csv"), Dataset.load(small_sample).boxes
    assert (set(rows.video), len(rows)) == ({"test-00"}, (people.video == "test-00").sum() * len(CLASSES))
    (other := tmp_path / video.name).write_bytes(video.read_bytes()[:-1] + b"?")
    assert "nor copies of them" in command("predict", bundle, other, "--out", tmp_path, "--boxes", small_sample).err


def test_a_datasets_boxes_in_pixels_are_refused(command, bundle, small_sample, tmp_path):
    dataset = Dataset.load(folder := shutil.copytree(small_sample, tmp_path / "data"))
    replace(dataset, boxes=dataset.boxes.assign(**dataset.boxes[BOX] * 96)).save(folder)
    result = command("predict", bundle, folder / "videos/test-00.mkv", "--out", tmp_path, "--boxes", folder)
    assert (result.code, "not in fractions of the picture" in result.err) == (2, True)
