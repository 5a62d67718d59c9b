"""Choosing keyframes, and buffering their frames in one pass over a source."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from painted import number_in, write_video

from actorlab.inference.keyframes import (
    MAX_CHUNK_KEYFRAMES,
    StoredFrameBuffer,
    buffered_chunks,
    given_keyframes,
    open_frame_buffer,
    regular_keyframes,
)
from actorlab.video.media import Media
from actorlab.video.store import StoreSettings, ingest
from actorlab.video.timeline import TIME_TOLERANCE


@pytest.fixture(scope="module", params=[(None, None), (1.0, 11.5)])
def uneven(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    steps = np.random.default_rng(0).integers(10, 120, 99)
    steps[40] = 7000
    millis = np.cumsum([0, *steps]).tolist()
    media = Media(write_video(folder / "uneven.mkv", 100, millis=millis), None, *request.param)
    ingest(media, folder / "entry", StoreSettings())
    return media, StoredFrameBuffer(folder / "entry", media.start)


@settings(max_examples=12)
@given(st.sampled_from([0.03, 0.1, 0.5, 3, 60]), st.lists(st.floats(-2, 2), min_size=1, max_size=4))
def test_a_source_shows_the_frames_that_the_store_does(uneven, interval, offsets):
    (media, stored), seen = uneven, []
    with open_frame_buffer(media) as buffer:
        for chunk in buffered_chunks(buffer, regular_keyframes(interval, buffer.start, buffer.gaps), np.array(offsets)):
            times = np.add.outer([one.seconds for one in chunk], offsets).ravel()
            ours, theirs = (
                {i: number_in(planes.y[..., None].repeat(3, 2)) for i, planes in one.planes(times)}
                for one in (buffer, stored)
            )
            assert ours == theirs
            seen += chunk
    expected = np.arange(0, stored.duration, interval).round(6)
    ((start, end, _),) = stored.gaps
    expected = expected[
        (expected >= buffer.start) & ((expected < start - TIME_TOLERANCE) | (expected >= end - TIME_TOLERANCE))
    ]
    assert [one.seconds for one in seen] == expected.tolist()
    for one, following in pairwise(seen):
        assert one.end == following.start or one.end <= start < end - TIME_TOLERANCE <= following.start


def test_frames_that_no_clip_reads_are_not_kept(tmp_path):
    most = 0
    with open_frame_buffer(Media(write_video(tmp_path / "long.mp4", 2000, size=(32, 24)))) as buffer:
        for _ in buffered_chunks(buffer, regular_keyframes(1, 0), np.array([-0.2, 0])):
            most = max(most, len(buffer._held))
    assert 3 * MAX_CHUNK_KEYFRAMES <= most < 4 * MAX_CHUNK_KEYFRAMES


def test_given_keyframes_split_the_time_between_them():
    assert list(given_keyframes(np.array([0.2, 1.22, 5]), 1, 0)) == [(0, 0.2, 0.71), (0.71, 1.22, 1.72), (4.5, 5, 5.5)]
