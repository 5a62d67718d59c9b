"""Choosing keyframes and merging, through CVAT's format: it has tracks, single frames and ranges of frames."""

import re
from fractions import Fraction

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.importing.keyframes import choose_keyframes
from actorlab.data.importing.merging import match_people
from actorlab.data.tables import BOX, empty_table


@pytest.fixture
def job(workdir, command):
    """Import a job. A track is (label, first frame, last frame, left edge); the video has 10 frames a second."""

    def imports(tracks, *options, frames=range(60), labels=None, rate=10):
        workdir.video("hall.mp4", 60, rate)

        def track(number, label, first, last, left):
            boxes = [
                f'<box frame="{n}" outside="{int(n > last)}" xtl="{left}" ytl="10" xbr="{left + 40}" ybr="90"/>'
                for n in range(first, min(last + 2, frames.stop))
            ]
            return f'<track id="{number}" label="{label}">{"".join(boxes)}</track>'

        names = "".join(f"<label><name>{name}</name></label>" for name in labels or sorted({t[0] for t in tracks}))
        meta = f"<size>{len(frames)}</size><start_frame>{frames.start}</start_frame><labels>{names}</labels>"
        body = "".join(track(number, *one) for number, one in enumerate(tracks))
        file = workdir.file("hall.xml", f"<annotations><meta><job>{meta}</job></meta>{body}</annotations>")
        result = command("import", "cvat", file, "--videos", workdir.videos, "--out", workdir.out, *options)
        assert (result.code, command("check", workdir.out).code) == (0, 0), result.err
        imports.log = result.err
        return Dataset.load(workdir.out)

    return imports


def people(workdir, dataset):
    """(seconds, left edge in pixels, track, actions)"""
    return sorted((row[0], round(row[1][0] * 200), *row[2:]) for row in workdir.rows(dataset.boxes))


def test_short_events_keep_their_middle_frame(job):
    dataset = job([("stand", 0, 59, 100), ("fall", 9, 11, 10), ("fall", 23, 25, 10), ("fall", 46, 48, 10)])
    assert dataset.keyframes.seconds.tolist() == [0, 1, 2, 2.4, 3, 4, 4.7, 5]
    assert dataset.class_counts() == {"fall": 3, "stand": 8}


@pytest.mark.parametrize("options", [(), ("--interval", "0")])
def test_single_drawn_frames_are_kept_and_the_frames_between_are_not_empty_scenes(job, options):
    dataset = job([("wave", n, n, 10) for n in (3, 4, 8, 45)], *options)
    assert dataset.keyframes.seconds.tolist() == dataset.boxes.seconds.tolist() == [0.3, 0.4, 0.8, 4.5]


EVENTS = st.lists(st.tuples(st.integers(0, 99), st.integers(1, 15), st.sampled_from("ab")), min_size=1, max_size=6)


@given(st.lists(EVENTS, min_size=1, max_size=3), st.sampled_from([0.5, 1, 4]))
def test_every_run_of_an_action_keeps_a_keyframe(tracks, interval):
    doing = [[{name for start, length, name in one if 0 <= n - start < length} for n in range(100)] for one in tracks]
    rows = [("v", n / 10, track, sorted(names)) for track, one in enumerate(doing) for n, names in enumerate(one)]
    boxes = pd.DataFrame(rows, columns=["video", "seconds", "track", "actions"])
    manifest = Manifest(sources=("test",), classes={"a": None, "b": None}, multi_label=True)
    dataset = Dataset(manifest, empty_table("videos"), boxes[:100][["video", "seconds"]], boxes)
    thinned = choose_keyframes(dataset, interval, True, empty_table("keyframes"), empty_table("keyframes"))
    kept = {round(time * 10) for time in thinned.keyframes.seconds}
    runs = []
    for one in doing:
        for name in "ab":
            marks = "".join("x" if name in names else " " for names in one)
            runs += [set(range(*run.span())) for run in re.finditer("x+", marks)]
    regular = set(range(0, 100, round(interval * 10)))
    assert all(run & kept for run in runs)
    assert regular <= kept and len(kept - regular) <= sum(not run & regular for run in runs)


def test_a_second_job_adds_its_frames_and_its_people_get_other_ids(workdir, job):
    job([("walk", 0, 29, 10)], frames=range(30))
    dataset = job([("walk", 30, 49, 100)], frames=range(30, 60))
    assert people(workdir, dataset) == [(n, 10, 0, ["walk"]) for n in (0, 1, 2)] + [
        (n, 100, 1, ["walk"]) for n in (3, 4)
    ]
    assert len(dataset.keyframes) == 6 and dataset.partial.empty


def test_a_correction_replaces_its_range_and_says_so(workdir, job):
    job([("run", 23, 25, 150), ("walk", 0, 59, 10)])
    dataset = job([("run", 20, 39, 12)], frames=range(20, 40), labels=["run", "walk"])
    walks = [(n, 10, 1, ["walk"]) for n in (0, 1, 4, 5)]
    assert people(workdir, dataset) == sorted([*walks, (2, 12, 1, ["run"]), (3, 12, 1, ["run"])])
    assert "Replaced the labels of run, walk on 3 keyframes: hall (2 to 3 s)" in job.log


def test_a_new_class_joins_the_people_that_it_overlaps(workdir, job):
    job([("sit", 0, 19, 10), ("stand", 0, 19, 100), ("sit", 14, 16, 150)], frames=range(20))
    dataset = job([("talk", 0, 19, 104), ("talk", 0, 9, 55)], frames=range(20))
    assert people(workdir, dataset) == [
        (0, 10, 0, ["sit"]), (0, 55, 3, ["talk"]), (0, 104, 1, ["stand", "talk"]),
        (1, 10, 0, ["sit"]), (1, 104, 1, ["stand", "talk"]),
        (1.5, 10, 0, ["sit"]), (1.5, 104, 1, ["stand", "talk"]), (1.5, 150, 2, ["sit"]),
    ]  # fmt: skip
    assert dataset.manifest.multi_label and dataset.partial.empty

    corrected = job([("talk", 0, 19, 10)], frames=range(20))
    assert people(workdir, corrected)[:2] == [(0, 10, 0, ["sit", "talk"]), (0, 104, 1, ["stand"])]
    assert corrected.class_counts() == {"sit": 4, "stand": 3, "talk": 3}


def test_a_class_is_masked_on_the_frames_that_were_not_labelled_for_it(job):
    job([("sit", 0, 29, 10)], frames=range(30))
    dataset = job([("talk", 20, 39, 10)], frames=range(20, 40))
    assert dataset.labelled_matrix(dataset.keyframes).astype(int).tolist() == [[1, 0], [1, 0], [1, 1], [0, 1]]


def test_people_without_actions_stay_when_some_get_actions(workdir):
    workdir.video("hall.mp4", 60, rate=Fraction(30000, 1001))
    rows = [f"{frame},{person},{left},10,40,80,1,1,1" for frame in range(1, 61) for person, left in ((7, 10), (8, 100))]
    tracks, actions = workdir.file("hall.txt", "\n".join(rows)), workdir.file("a.csv", "hall,1,0.5,0.1,0.7,0.9,sit")
    workdir.imports("mot", tracks)
    dataset = workdir.imports("ava", actions)
    assert people(workdir, dataset)[2:] == [(1.001, 10, 7, None), (1.001, 100, 8, ["sit"])]
    for again in (("ava", actions), ("mot", tracks)):
        assert people(workdir, workdir.imports(*again))[2:] == people(workdir, dataset)[2:]


def test_neighbouring_frames_of_two_jobs_stay_apart(job):
    job([("walk", 0, 29, 10), ("fall", 29, 29, 100)], frames=range(30), rate=50)
    dataset = job([("walk", 30, 59, 10)], frames=range(30, 60), labels=["fall", "walk"], rate=50)
    assert (dataset.keyframes.seconds.tolist(), dataset.class_counts()["fall"]) == ([0, 0.58, 0.6, 1], 1)


def test_a_single_drawn_frame_replaces_no_other(job):
    job([("walk", 0, 59, 10)])
    assert job([("walk", 25, 25, 10)]).boxes.seconds.tolist() == [0, 1, 2, 2.5, 3, 4, 5]


def test_old_tracks_are_not_absent_from_a_keyframe_that_a_new_class_adds(workdir, job):
    job([("sit", 0, 59, 10), ("sit", 0, 59, 100)])
    dataset = job([("fall", 23, 25, 100)])
    assert workdir.rows(dataset.ignored) == [(2.4, [0.05, 0.1, 0.25, 0.9], 0)]


def test_an_interval_keeps_the_events_of_a_table(workdir):
    workdir.video("hall.mp4")
    rows = "".join(f"hall,{seconds},0.1,0.1,0.5,0.5,fall\n" for seconds in (1.0, 1.1, 1.7, 1.8))
    assert workdir.imports("ava", workdir.file("a.csv", rows), "--interval", 1).keyframes.seconds.tolist() == [1, 1.7]


@given(st.lists(st.integers(0, 12), max_size=5), st.lists(st.integers(0, 12), max_size=5))
def test_people_pair_up_once_each_and_no_close_pair_is_left(old, new):
    def boxes(lefts):
        corners = pd.DataFrame([(left, 0, left + 9, 1) for left in lefts], columns=BOX, dtype=float)
        return corners.assign(video="v", seconds=0.0)

    i, j = match_people(boxes(old), boxes(new))
    assert len(set(i)) == len(set(j)) == len(i) and all(abs(old[a] - new[b]) <= 3 for a, b in zip(i, j, strict=True))
    free = [[left for n, left in enumerate(side) if n not in taken] for side, taken in ((old, i), (new, j))]
    assert all(abs(a - b) > 3 for a in free[0] for b in free[1])
