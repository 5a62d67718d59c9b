import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from actorlab.data.checks import find_problems, find_schema_problems, find_split_problems
from actorlab.data.dataset import Dataset
from actorlab.data.tables import BOX


@pytest.fixture
def dataset(small_sample):
    """With plain lists in its cells, which are easy to change."""
    loaded = Dataset.load(small_sample)
    videos = loaded.videos.assign(labelled=loaded.videos.labelled.tolist())
    return replace(loaded, videos=videos, boxes=loaded.boxes.assign(actions=loaded.boxes.actions.tolist()))


def problems_in(dataset):
    return find_problems(dataset, dict.fromkeys(dataset.videos.video, 6.0))


def places(problems):
    return {(problem.file.removesuffix(".parquet"), problem.row, problem.cause) for problem in problems}


def test_a_box_may_reach_past_the_edge(dataset):
    dataset.boxes.loc[0, BOX] = -0.2, 0.5, 0.3, 1.4
    assert find_schema_problems(dataset) == problems_in(dataset) == []


def test_every_bad_row_is_listed_at_once(dataset):
    boxes, keyframes, videos = dataset.boxes, dataset.keyframes, dataset.videos
    boxes.loc[1, BOX] = 0.5, 0.1, 0.2, 0.9
    boxes.loc[2, BOX] = 10, 20, 50, 120
    boxes.loc[3, BOX] = 1.1, 0.1, 1.2, 0.9
    boxes.loc[4, "y2"] = np.nan
    boxes.at[5, "actions"] = ["jump", "fly"]
    boxes.loc[6, "seconds"] = 0.75
    boxes.at[7, "actions"] = []  # someone who is doing none of the actions is fine
    last = len(boxes) - 1
    boxes.at[last, "actions"] = ["wave"]
    boxes.loc[boxes.video.eq("test-01") & (boxes.index < last), "actions"] = pd.Series([["jump"]] * last)
    videos.at[7, "labelled"] = ["jump"]
    videos.loc[1, "split"] = "dev"
    videos.loc[8] = {**videos.loc[0], "split": "test"}
    for row, keyframe in enumerate([("train-00", 6.5), ("train-00", -1), ("ghost", 1), ("train-00", 0.5)], 48):
        keyframes.loc[row] = keyframe

    twice = "The same {} is listed twice, so it may be in two splits"
    assert places(problems_in(dataset)) == {
        ("boxes", 1, "A box is empty or inverted"),
        ("boxes", 2, "A box is not in fractions of the picture"),
        ("boxes", 3, "A box is wholly outside the picture"),
        ("boxes", 4, "y2 is missing or NaN"),
        ("boxes", 5, "Unknown class"),
        ("boxes", 6, "A box is not on a keyframe"),
        ("boxes", last, "An action is not among the classes labelled in its video"),
        ("videos", 1, "Unknown split"),
        *(("videos", row, twice.format(noun)) for row in (0, 8) for noun in ("video", "file")),
        ("keyframes", 48, "A label is past the end of its video"),
        ("keyframes", 49, "A label is before the start of its video"),
        ("keyframes", 50, "Unknown video"),
        *(("keyframes", row, "A keyframe is listed twice") for row in (0, 51)),
    }


def test_no_cap_on_the_rows_listed(dataset):
    boxes = pd.concat([dataset.boxes] * 10, ignore_index=True).assign(x2=0.0, x1=0.5)
    inverted = [p.row for p in problems_in(replace(dataset, boxes=boxes)) if p.cause == "A box is empty or inverted"]
    assert inverted == list(range(len(boxes)))


def test_empty_tables(dataset):
    empty = Dataset(dataset.manifest, dataset.videos[:0], dataset.keyframes[:0], dataset.boxes[:0])
    assert places(problems_in(empty)) == {(name, None, "A table is empty") for name in ("videos", "keyframes", "boxes")}


def test_single_label_needs_one_action_each(dataset):
    single = replace(dataset, manifest=dataset.manifest.model_copy(update={"multi_label": False}))
    assert [p.row for p in problems_in(single)] == np.flatnonzero(dataset.boxes.actions.map(len) > 1).tolist()


def test_missing_and_mistyped_columns(dataset):
    broken = replace(dataset, boxes=dataset.boxes.drop(columns="x1").assign(seconds="soon", actions="jump"))
    assert [problem.cause.split()[1] for problem in find_schema_problems(broken)] == ["seconds", "x1", "actions"]


def test_a_group_across_our_split(dataset):
    videos = dataset.videos.assign(split=["train", "val", "val", "val", "train", "train", "test", "train"])
    assert [problem.row for problem in find_split_problems(videos, videos.group)] == [0, 1]


def test_check_counts_people_not_labels(command, small_sample, dataset):
    result = command("check", small_sample, "--json")
    report = json.loads(result.out)
    assert (result.code, report["errors"], report["videos"], report["keyframes"]) == (0, [], 8, 48)
    assert report["boxes"] == len(dataset.boxes) < sum(report["classes"].values())
    assert report["classes"]["jump"] == sum("jump" in actions for actions in dataset.boxes.actions)


def test_check_profiles_the_data(command, small_sample, dataset, tmp_path):
    folder = shutil.copytree(small_sample, tmp_path / "data")
    boxes = dataset.boxes[dataset.boxes.video == "train-00"][:3].assign(actions=[["jump"], ["jump", "wave"], []])
    replace(dataset, boxes=pd.concat([boxes, boxes[:1].assign(video="test-00", y1=0.0, y2=0.6)])).save(folder)
    report = json.loads(command("check", folder, "--json").out)
    assert [(counts["jump"], counts["wave"]) for counts in report["classes_by_split"].values()] == [(2, 1), (1, 0)]
    assert set(report["missing_from_split"]["test"]) - set(report["missing_from_split"]["train"]) == {"wave"}
    assert {name: n for name, n in report["box_heights"].items() if n} == {"16-31": 3, "64-127": 1}
    assert {name: n for name, n in report["people_per_keyframe"].items() if n} == {"0": 46, "1": 1, "3-4": 1}
    assert "The test split has no example of these classes: walk left" in command("check", folder).out


def test_check_names_bad_videos_and_bad_rows_together(command, small_sample, dataset, tmp_path):
    folder = shutil.copytree(small_sample, tmp_path / "data")
    (folder / "videos/train-01.mkv").unlink()
    (folder / "videos/train-02.mkv").write_text("not a video")
    dataset.boxes.loc[3, "x2"] = 0.001
    dataset.save(folder)
    result = command("check", folder, "--json")
    assert result.code == 2
    assert [error["row"] for error in json.loads(result.out)["errors"]] == [None, None, 3]
    assert all(name in result.err for name in ("train-01.mkv", "train-02.mkv", "boxes.parquet, row 3"))


def test_a_later_format_is_refused(command, small_sample, tmp_path):
    manifest = shutil.copytree(small_sample, tmp_path / "data") / "dataset.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 99'))
    result = command("check", manifest.parent)
    assert result.code == 2
    assert "format version 99" in result.err


def test_a_class_with_no_negative_example_is_reported(workdir, command):
    workdir.video("a.mp4")
    rows = "a,1,0.1,0.1,0.5,0.5,sit\na,2,0.1,0.1,0.5,0.5,sit\na,2,0.1,0.1,0.5,0.5,talk"
    workdir.imports("ava", workdir.file("a.csv", rows))
    assert json.loads(command("check", workdir.out, "--json").out)["without_negatives"] == ["sit"]
    assert "no negative example" in command("check", workdir.out).out


@pytest.mark.slow
def test_prepare_leaves_out_a_copy_and_a_class_that_nothing_is_labelled_for(workdir, command, monkeypatch):
    root = workdir.root / "workspace"
    command("init", root, "--recipe", "sample")
    workdir.out = root / "data"
    for name, frames, side in (("a", 30, "train"), ("copy", 30, "val"), ("b", 31, "val")):
        workdir.video(f"{name}.mp4", frames)
        dataset = workdir.imports("ava", workdir.file("a.csv", f"{name},1,0.1,0.1,0.5,0.5,sit"), "--split", side)
    dataset.with_manifest(classes={"old": 1, "sit": 2}).save(workdir.out)
    monkeypatch.chdir(root)
    assert "Left out copy: it is the same file as the train video a." in command("prepare").out
    prepared = Dataset.load(root / "prepared")
    assert (prepared.videos.video.tolist(), prepared.manifest.classes) == (["a", "b"], {"sit": 2})
