import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from painted import number_in, paint, write_video

from actorlab.video.clips import (
    ClipSettings,
    CropParams,
    ViewSpec,
    crop_clip,
    crop_clip_into,
    expand_boxes,
    to_pixel_boxes,
)

corner = st.floats(-0.5, 1.5)
side = st.integers(2, 2000)


def test_expansion_is_about_the_centre():
    grown = expand_boxes(np.array([[0.2, 0.4, 0.4, 0.8]]), np.array([1.5]))
    assert grown[0] == pytest.approx([0.15, 0.3, 0.45, 0.9])


@given(corner, corner, corner, corner, side, side)
def test_rectangles_are_inside_the_picture_and_close_to_the_box(a, b, c, d, width, height):
    box = np.array([[min(a, c), min(b, d), max(a, c), max(b, d)]])
    x1, y1, x2, y2 = rectangle = to_pixel_boxes(box, width, height)[0]
    assert 0 <= x1 < x2 <= width + width % 2
    assert 0 <= y1 < y2 <= height + height % 2
    assert not (rectangle % 2).any()
    assert np.abs(rectangle - box[0].clip(0, 1) * [width, height, width, height]).max() <= 2.001


@pytest.mark.parametrize("flip", [False, True])
def test_crops_match_cropping_the_whole_picture(tmp_path, store, flip):
    video = store(write_video(tmp_path / "bars.mp4", 30))
    crops = crop_clip(
        video, np.array([21 / 25]), np.array([[0.25, 0.25, 0.75, 0.75], [0.5, -1, 2, 0.5]]), (48, 36), flip
    )
    for crop, window in zip(crops[:, 0], [np.s_[24:72, 32:96], np.s_[:48, 64:]], strict=True):
        expected = cv2.resize(paint(21)[window], (48, 36))[:, :: -1 if flip else 1]
        assert np.abs(crop.astype(int) - expected).mean() < 3


@pytest.mark.parametrize(("rate", "numbers"), [(30, [22, 26, 30, 34]), (60, [44, 52, 60, 68]), (15, [11, 13, 15, 17])])
def test_a_clip_spans_the_same_time_at_any_rate(tmp_path, store, rate, numbers):
    video = store(write_video(tmp_path / "bars.mkv", rate=rate))
    times = ClipSettings(frames=4, stride=4, fps=30).times(1.0)
    clip = np.empty((4, 64, 64, 3), np.uint8)
    crop_clip_into(*CropParams(ViewSpec(64), np.array([[0, 0, 1, 1]])).crop_request([clip], video, times))
    assert [number_in(frame) for frame in clip] == numbers


def test_views():
    settings = ClipSettings(expand=2, size=112, test_size=128)
    box, (view,) = np.array([[0.4, 0.4, 0.6, 0.6]]), settings.test_views()
    fixed = CropParams.for_view(settings, view, box)
    assert (view, fixed.people[0].tolist()) == (ViewSpec(128, flip=False), pytest.approx([0.3, 0.3, 0.7, 0.7]))
    assert fixed.scene_box(400, 200).tolist() == [0.25, 0, 0.75, 1]

    drawn = [CropParams.for_view(settings, ViewSpec(112, seed=(seed,)), box) for seed in range(200)]
    factors = np.array([params.people[0, 2] - params.people[0, 0] for params in drawn]) / 0.2
    assert 1 <= factors.min() < 1.05 < 1.95 < factors.max() <= 2
    assert all(0 <= edge <= 1 for params in drawn for edge in params.scene_box(400, 200))
