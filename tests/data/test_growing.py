import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from actorlab.cli.import_labels import import_labels
from actorlab.data.classes import class_ids
from actorlab.data.dataset import Dataset
from actorlab.data.splits import DataSettings, assign_splits
from actorlab.runtime.dvc.data import DataVersion, tracked_hash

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
    assert [(row[0], row[3]) for row in desk.rows(dataset.boxes)] == [
        (1, ["sit"]), (0.5, ["wave"]), (1, ["walk"]), (2, ["walk"]), (1, ["walk"])
    ]  # fmt: skip
    assert dataset.labelled_matrix(dataset.keyframes).astype(int).tolist() == [
        [1, 1, 0], [0, 1, 1], [1, 1, 0], [1, 1, 0], [0, 1, 1]
    ]  # fmt: skip
    assert dataset.videos.split.tolist() == ["test", "test", "train"]


def test_replace_discards_what_the_new_labels_do_not_cover(desk, first):
    dataset = desk.imports(*second(desk), "--rename", "Walking=walk", "--replace")
    assert [(row[0], row[3]) for row in desk.rows(dataset.boxes)] == [(1, ["sit"]), (0.5, ["wave"]), (1, ["walk"])]
    assert dataset.labelled_matrix(dataset.videos).astype(int).tolist() == [[1, 1, 0], [0, 1, 1], [0, 1, 1]]


def test_a_corrected_label_map_renames_its_classes_and_keeps_their_ids(desk, first):
    desk.imports("ava", desk.file("c.csv", f"c,1,{BOX},1"), "--labels", desk.root / "first.txt")
    corrected = "--labels", desk.file("corrected.txt", "1: seated\n2: stroll")
    halfway = desk.imports("ava", desk.root / "first.csv", *corrected)
    assert halfway.class_counts() == {"sit": 1, "walk": 0, "seated": 1, "stroll": 2}
    dataset = desk.imports("ava", desk.root / "c.csv", *corrected)
    assert (dataset.manifest.classes, dataset.class_counts()) == (
        {"seated": 1, "stroll": 2},
        {"seated": 2, "stroll": 2},
    )


def test_another_label_map_with_the_same_ids_adds_its_classes(desk, first):
    labels = desk.file("more.csv", f"a,1,{BOX},2\nb,1,{BOX},2\nb,2,{BOX},2")
    dataset = desk.imports("ava", labels, "--labels", desk.file("more.txt", "1: talk\n2: carry"))
    assert dataset.class_counts() == {"sit": 1, "walk": 2, "talk": 0, "carry": 3}


def test_one_shared_box_does_not_make_another_label_map_a_correction(desk, first):
    labels = desk.file("more.csv", f"a,1,{BOX},1\nb,0,{BOX},2")
    dataset = desk.imports("ava", labels, "--labels", desk.file("more.txt", "1: talk\n2: carry"))
    assert dataset.class_counts() == {"sit": 1, "walk": 2, "talk": 1, "carry": 1}


def test_a_new_class_changes_no_id(desk, first):
    dataset = desk.imports("ava", desk.file("c.csv", f"c,1,{BOX},0"), "--labels", desk.file("c.txt", "0: wave"))
    assert class_ids(dataset.manifest.classes) == {"sit": 1, "walk": 2, "wave": 3}


def test_rename_on_a_second_import_renames_the_datasets_class(desk, first):
    again = "ava", desk.root / "first.csv", "--labels", desk.root / "first.txt"
    assert desk.imports(*again, "--rename", "sit=seated").manifest.classes == {"seated": 1, "walk": 2}
    dataset = desk.imports("ava", desk.file("c.csv", f"c,1,{BOX},stroll"), "--rename", "walk=stroll")
    assert (dataset.manifest.classes, dataset.class_counts()) == (
        {"seated": 1, "stroll": 2},
        {"seated": 1, "stroll": 3},
    )


def test_a_class_that_no_video_is_labelled_for_goes(desk, first):
    labels = desk.file("again.csv", f"a,1,{BOX},walk\nb,1,{BOX},walk")
    assert desk.imports("ava", labels, "--replace").manifest.classes == {"walk": 2}


def test_classes_are_renamed_joined_and_removed_and_the_others_keep_their_ids(desk, command):
    desk.video("a.mp4")
    desk.imports("ava", desk.file("a.csv", "".join(f"a,{n / 2},{BOX},{name}\n" for n, name in enumerate("abcd"))))
    result = command("classes", desk.out, "--remove", "a", "--rename", "b=x", "--rename", "c=x")
    assert (result.code, result.out) == (0, "2: x (2 boxes)\n4: d (1 boxes)\n")
    assert [row[3] for row in desk.rows(Dataset.load(desk.out).boxes)] == [[], ["x"], ["x"], ["d"]]
    assert command("check", desk.out).code == 0
    assert "has no classes ['a']" in command("classes", desk.out, "--remove", "a").err


@pytest.mark.parametrize("names", [("นั่ง", "นิ่ง"), ("चल", "चाल"), ("走る", "歩く"), ("👋", "🏃")])
def test_names_in_any_script_stay_apart(desk, names):
    desk.video("a.mp4")
    for name in names:
        dataset = desk.imports("ava", desk.file("a.csv", f"a,1,{BOX},{name}"))
    assert dataset.classes == list(names)


def test_imports_at_once_all_land(desk):
    for name in "abc":
        desk.video(f"{name}.mp4")
    files = [desk.file(f"{name}.csv", f"{name},1,{BOX},sit") for name in "abc"]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda file: import_labels("ava", file, desk.videos, desk.out), files))
    assert Dataset.load(desk.out).videos.video.tolist() == ["a", "b", "c"]


def test_a_dataset_of_version_1_opens_and_grows(desk, first):
    for name in ("partial", "origins"):
        (desk.out / f"{name}.parquet").unlink()
    manifest = desk.out / "dataset.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 1'))
    assert desk.rows(Dataset.load(desk.out).boxes) == desk.rows(first.boxes)
    dataset = desk.imports(*second(desk))
    assert (dataset.manifest.format_version, dataset.origins.video.tolist()) == (2, ["c"])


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
    assert len(desk.imports("ava", desk.file("c.csv", "b,0"), "--replace").keyframes) == 3
    assert "A table is empty" in desk.refuses("ava", desk.file("d.csv", "a,1"), "--replace")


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
