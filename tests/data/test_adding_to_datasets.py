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
def first(workdir):
    workdir.video("a.mp4")
    workdir.video("b.mp4", 31)
    workdir.video("c.mp4", 32)
    labels = workdir.file("first.csv", f"a,1,{BOX},1\nb,1,{BOX},2\nb,2,{BOX},2")
    return workdir.imports("ava", labels, "--labels", workdir.file("first.txt", "1: sit\n2: walk"), "--split", "test")


def second(workdir, names="1: Walking\n2: wave"):
    labels = workdir.file("second.csv", f"b,0.5,{BOX},2\nc,1,{BOX},1")
    return "ava", labels, "--labels", workdir.file("second.txt", names), "--split", "train"


def test_classes_join_by_name_and_are_masked_where_they_were_not_labelled(workdir, first):
    dataset = workdir.imports(*second(workdir), "--rename", "Walking=walk")
    assert dataset.manifest.classes == {"sit": 1, "walk": 2, "wave": None}
    assert [(row[0], row[3]) for row in workdir.rows(dataset.boxes)] == [
        (1, ["sit"]), (0.5, ["wave"]), (1, ["walk"]), (2, ["walk"]), (1, ["walk"])
    ]  # fmt: skip
    assert dataset.labelled_matrix(dataset.keyframes).astype(int).tolist() == [
        [1, 1, 0], [0, 1, 1], [1, 1, 0], [1, 1, 0], [0, 1, 1]
    ]  # fmt: skip
    assert dataset.videos.split.tolist() == ["test", "test", "train"]


def test_replace_discards_what_the_new_labels_do_not_cover(workdir, first):
    dataset = workdir.imports(*second(workdir), "--rename", "Walking=walk", "--replace")
    assert [(row[0], row[3]) for row in workdir.rows(dataset.boxes)] == [(1, ["sit"]), (0.5, ["wave"]), (1, ["walk"])]
    assert dataset.labelled_matrix(dataset.videos).astype(int).tolist() == [[1, 1, 0], [0, 1, 1], [0, 1, 1]]


def test_a_corrected_label_map_renames_its_classes_and_keeps_their_ids(workdir, first):
    workdir.imports("ava", workdir.file("c.csv", f"c,1,{BOX},1"), "--labels", workdir.root / "first.txt")
    corrected = "--labels", workdir.file("corrected.txt", "1: seated\n2: stroll")
    halfway = workdir.imports("ava", workdir.root / "first.csv", *corrected)
    assert halfway.class_counts() == {"sit": 1, "walk": 0, "seated": 1, "stroll": 2}
    dataset = workdir.imports("ava", workdir.root / "c.csv", *corrected)
    assert (dataset.manifest.classes, dataset.class_counts()) == (
        {"seated": 1, "stroll": 2},
        {"seated": 2, "stroll": 2},
    )


def test_another_label_map_with_the_same_ids_adds_its_classes(workdir, first):
    labels = workdir.file("more.csv", f"a,1,{BOX},2\nb,1,{BOX},2\nb,2,{BOX},2")
    dataset = workdir.imports("ava", labels, "--labels", workdir.file("more.txt", "1: talk\n2: carry"))
    assert dataset.class_counts() == {"sit": 1, "walk": 2, "talk": 0, "carry": 3}


def test_one_shared_box_does_not_make_another_label_map_a_correction(workdir, first):
    labels = workdir.file("more.csv", f"a,1,{BOX},1\nb,0,{BOX},2")
    dataset = workdir.imports("ava", labels, "--labels", workdir.file("more.txt", "1: talk\n2: carry"))
    assert dataset.class_counts() == {"sit": 1, "walk": 2, "talk": 1, "carry": 1}


def test_a_new_class_changes_no_id(workdir, first):
    dataset = workdir.imports(
        "ava", workdir.file("c.csv", f"c,1,{BOX},0"), "--labels", workdir.file("c.txt", "0: wave")
    )
    assert class_ids(dataset.manifest.classes) == {"sit": 1, "walk": 2, "wave": 3}


def test_rename_on_a_second_import_renames_the_datasets_class(workdir, first):
    again = "ava", workdir.root / "first.csv", "--labels", workdir.root / "first.txt"
    assert workdir.imports(*again, "--rename", "sit=seated").manifest.classes == {"seated": 1, "walk": 2}
    dataset = workdir.imports("ava", workdir.file("c.csv", f"c,1,{BOX},stroll"), "--rename", "walk=stroll")
    assert (dataset.manifest.classes, dataset.class_counts()) == (
        {"seated": 1, "stroll": 2},
        {"seated": 1, "stroll": 3},
    )


def test_a_class_that_no_video_is_labelled_for_is_removed(workdir, first):
    labels = workdir.file("again.csv", f"a,1,{BOX},walk\nb,1,{BOX},walk")
    assert workdir.imports("ava", labels, "--replace").manifest.classes == {"walk": 2}


def test_classes_are_renamed_joined_and_removed_and_the_others_keep_their_ids(workdir, command):
    workdir.video("a.mp4")
    workdir.imports("ava", workdir.file("a.csv", "".join(f"a,{n / 2},{BOX},{name}\n" for n, name in enumerate("abcd"))))
    result = command("classes", workdir.out, "--remove", "a", "--rename", "b=x", "--rename", "c=x")
    assert (result.code, result.out) == (0, "2: x (2 boxes)\n4: d (1 boxes)\n")
    assert [row[3] for row in workdir.rows(Dataset.load(workdir.out).boxes)] == [[], ["x"], ["x"], ["d"]]
    assert command("check", workdir.out).code == 0
    assert "has no classes ['a']" in command("classes", workdir.out, "--remove", "a").err


@pytest.mark.parametrize("names", [("นั่ง", "นิ่ง"), ("चल", "चाल"), ("走る", "歩く"), ("👋", "🏃")])
def test_names_in_any_script_stay_apart(workdir, names):
    workdir.video("a.mp4")
    for name in names:
        dataset = workdir.imports("ava", workdir.file("a.csv", f"a,1,{BOX},{name}"))
    assert dataset.classes == list(names)


def test_imports_at_once_are_all_kept(workdir):
    for name in "abc":
        workdir.video(f"{name}.mp4")
    files = [workdir.file(f"{name}.csv", f"{name},1,{BOX},sit") for name in "abc"]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda file: import_labels("ava", file, workdir.videos, workdir.out), files))
    assert Dataset.load(workdir.out).videos.video.tolist() == ["a", "b", "c"]


def test_a_dataset_of_version_1_opens_and_can_be_added_to(workdir, first):
    for name in ("partial", "origins"):
        (workdir.out / f"{name}.parquet").unlink()
    manifest = workdir.out / "dataset.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 1'))
    assert workdir.rows(Dataset.load(workdir.out).boxes) == workdir.rows(first.boxes)
    dataset = workdir.imports(*second(workdir))
    assert (dataset.manifest.format_version, dataset.origins.video.tolist()) == (2, ["c"])


def test_a_class_that_differs_only_in_spelling(workdir, first):
    assert '--rename "Walk=walk"' in workdir.refuses(*second(workdir, "1: Walk\n2: wave"))
    assert workdir.imports(*second(workdir, "1: Walk\n2: wave"), "--rename", "Walk=Walk").classes == [
        "sit",
        "walk",
        "Walk",
        "wave",
    ]


def test_another_video_of_the_same_name_replaces_nothing(workdir, first):
    workdir.video("b.mp4", 40)
    assert "different video of the same name" in workdir.refuses(*second(workdir))


def test_a_new_video_follows_its_group_out_of_training(workdir):
    for name in "abc":
        workdir.video(f"{name}.mp4")
    groups = "--groups", workdir.file("groups.csv", "a,film\nb,film\nc,other")
    workdir.imports("ava", workdir.file("val.csv", f"a,1,{BOX},1"), "--split", "val", *groups)
    dataset = workdir.imports("ava", workdir.file("more.csv", f"b,1,{BOX},1\nc,1,{BOX},1"), *groups)
    assert assign_splits(dataset, DataSettings()).videos.split.tolist() == ["val", "val", "train"]


def test_a_correction_without_its_label_map(workdir, first):
    assert "bare ids" in workdir.refuses("ava", workdir.file("again.csv", f"a,1,{BOX},2"))


def test_videos_with_nobody_and_a_dataset_among_the_videos(workdir):
    workdir.video("a.mp4")
    workdir.video("b.mp4")
    workdir.out = workdir.videos / "data"
    workdir.imports("ava", workdir.file("a.csv", f"a,1,{BOX},sit"))
    dataset = workdir.imports("ava", workdir.file("b.csv", "a,1\nb,1\nb,2\n" + f"a,2,{BOX},sit"))
    assert (len(dataset.keyframes), len(dataset.boxes)) == (4, 1)
    assert len(workdir.imports("ava", workdir.file("c.csv", "b,0"), "--replace").keyframes) == 3
    assert "A table is empty" in workdir.refuses("ava", workdir.file("d.csv", "a,1"), "--replace")


def test_a_file_from_another_folder_is_never_used(workdir):
    workdir.video("run/02.mp4")
    workdir.video("sit/01.mp4")
    assert "A video is missing" in workdir.refuses("ava", workdir.file("a.csv", f"run/01,1,{BOX},1\nrun/02,1,{BOX},1"))


def test_an_import_updates_data_dvc_but_never_drops_what_it_tracks(workdir, command):
    workdir.video("a.mp4")
    root, labels = workdir.root / "workspace", workdir.file("a.csv", f"a,1,{BOX},sit")
    command("init", root)
    workdir.out = root / "data"
    workdir.imports("ava", labels)
    assert tracked_hash(root) == DataVersion.of(root).hash
    shutil.rmtree(workdir.out)
    assert "dvc pull" in workdir.refuses("ava", labels)
