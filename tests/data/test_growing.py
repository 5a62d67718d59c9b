import shutil

import pytest

from actorlab.components.data.splits import DataSettings, assign_splits
from actorlab.components.platform.versioning import DataVersion, tracked_hash

BOX = "0.1,0.1,0.5,0.5"


@pytest.fixture
def first(desk):
    desk.video("a.mp4")
    desk.video("b.mp4", 31)
    desk.video("c.mp4", 32)
    labels = desk.file("first.csv", f"a,1,{BOX},1\nb,1,{BOX},2\nb,2,{BOX},2")
    return desk.imports("ava", labels, "--labels", desk.file("first.txt", "1: sit\n2: walk"), "--split", "test")


def second(desk, names="1: Walking\n2: wave"):
    labels = desk.file("second.csv", f"b,0.5,{BOX},2\nc,1,{BOX},1")
    return "ava", labels, "--labels", desk.file("second.txt", names), "--split", "train"


def test_classes_join_by_name_and_are_masked_where_they_were_not_labelled(desk, first):
    dataset = desk.imports(*second(desk), "--rename", "Walking=walk")
    assert dataset.manifest.classes == {"sit": 1, "walk": 2, "wave": None}
    assert dataset.labelled_matrix(dataset.videos.video).astype(int).tolist() == [[1, 1, 0], [0, 1, 1], [0, 1, 1]]
    assert [(row[0], row[3]) for row in desk.rows(dataset.boxes)] == [(1, ["sit"]), (0.5, ["wave"]), (1, ["walk"])]
    assert dataset.videos.split.tolist() == ["test", "test", "train"]
    assert len(dataset.keyframes) == 3


def test_a_class_that_differs_only_in_spelling(desk, first):
    assert '--rename "Walk=walk"' in desk.refuses(*second(desk, "1: Walk\n2: wave"))
    assert desk.imports(*second(desk, "1: Walk\n2: wave"), "--rename", "Walk=Walk").classes == [
        "sit",
        "walk",
        "Walk",
        "wave",
    ]


def test_another_video_of_the_same_name_replaces_nothing(desk, first):
    desk.video("b.mp4", 40)
    assert "different video of the same name" in desk.refuses(*second(desk))


def test_a_new_video_follows_its_group_out_of_training(desk):
    for name in "abc":
        desk.video(f"{name}.mp4")
    groups = "--groups", desk.file("groups.csv", "a,film\nb,film\nc,other")
    desk.imports("ava", desk.file("val.csv", f"a,1,{BOX},1"), "--split", "val", *groups)
    dataset = desk.imports("ava", desk.file("more.csv", f"b,1,{BOX},1\nc,1,{BOX},1"), *groups)
    assert assign_splits(dataset, DataSettings()).videos.split.tolist() == ["val", "val", "train"]


def test_a_correction_without_its_label_map(desk, first):
    assert "bare ids" in desk.refuses("ava", desk.file("again.csv", f"a,1,{BOX},2"))


def test_videos_with_nobody_and_a_dataset_among_the_videos(desk):
    desk.video("a.mp4")
    desk.video("b.mp4")
    desk.out = desk.videos / "data"
    desk.imports("ava", desk.file("a.csv", f"a,1,{BOX},sit"))
    dataset = desk.imports("ava", desk.file("b.csv", "a,1\nb,1\nb,2\n" + f"a,2,{BOX},sit"))
    assert (len(dataset.keyframes), len(dataset.boxes)) == (4, 1)
    assert len(desk.imports("ava", desk.file("c.csv", "b,0")).keyframes) == 3


def test_a_file_from_another_folder_never_stands_in(desk):
    desk.video("run/02.mp4")
    desk.video("sit/01.mp4")
    assert "A video is missing" in desk.refuses("ava", desk.file("a.csv", f"run/01,1,{BOX},1\nrun/02,1,{BOX},1"))


def test_an_import_updates_data_dvc_but_never_drops_what_it_tracks(desk, command):
    desk.video("a.mp4")
    root, labels = desk.root / "workspace", desk.file("a.csv", f"a,1,{BOX},sit")
    command("init", root)
    desk.out = root / "data"
    desk.imports("ava", labels)
    assert tracked_hash(root) == DataVersion.of(root).hash
    shutil.rmtree(desk.out)
    assert "dvc pull" in desk.refuses("ava", labels)
