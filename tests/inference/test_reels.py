"""Reading a source as a stream."""

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from painted import number_in, write_video

from actorlab.components.inference import keyframes
from actorlab.components.video.ingest import StoreSettings, ingest
from actorlab.components.video.media import Media, UnreadableVideo
from actorlab.components.video.reels import StoredReel, open_reel


@pytest.fixture(scope="module", params=[(None, None), (1.0, 4.5)])
def uneven(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    millis = np.cumsum([0, *np.random.default_rng(0).integers(10, 120, 99)]).tolist()
    media = Media(write_video(folder / "uneven.mkv", 100, millis=millis), None, *request.param)
    ingest(media, folder / "entry", StoreSettings())
    return media, StoredReel(folder / "entry", media.start)


@settings(max_examples=12)
@given(st.sampled_from([0.03, 0.1, 0.5, 3, 60]), st.lists(st.floats(-2, 2), min_size=1, max_size=4))
def test_a_source_shows_the_frames_that_the_store_does(uneven, interval, offsets):
    (media, stored), seen = uneven, []
    with open_reel(media) as reel:
        for lot in keyframes.wound_to(reel, keyframes.every(interval, reel.start), np.array(offsets)):
            times = np.add.outer([one.seconds for one in lot], offsets).ravel()
            ours, theirs = (
                {i: number_in(planes.y[..., None].repeat(3, 2)) for i, planes in one.planes(times)}
                for one in (reel, stored)
            )
            assert ours == theirs
            seen += lot
    expected = np.arange(0, stored.duration, interval).round(6)
    assert [one.seconds for one in seen] == expected[expected >= reel.start].tolist()
    assert [one.end for one in seen[:-1]] == [one.start for one in seen[1:]]


def test_frames_that_no_clip_reads_are_not_kept(tmp_path):
    most = 0
    with open_reel(Media(write_video(tmp_path / "long.mp4", 2000, size=(32, 24)))) as reel:
        for _ in keyframes.wound_to(reel, keyframes.every(1, 0), np.array([-0.2, 0])):
            most = max(most, len(reel._held))
    assert 3 * keyframes.MOST_KEYFRAMES <= most < 4 * keyframes.MOST_KEYFRAMES


def test_given_keyframes_share_out_the_time_between_them():
    assert list(keyframes.at(np.array([0.2, 1.22, 5]), 1, 0)) == [(0, 0.2, 0.71), (0.71, 1.22, 1.72), (4.5, 5, 5.5)]


@pytest.mark.parametrize("packet", [3, 40, 69])
def test_damage_is_found_up_to_the_last_frame(tmp_path, packet):
    """With FFmpeg's frame threads, that of the last frames would pass."""

    def read_through():
        with open_reel(Media(path)) as reel:
            reel.wind(np.array([99.0]), np.empty(0))

    path = write_video(tmp_path / "hurt.mp4")
    read_through()
    with av.open(path) as container:
        entry = container.streams.video[0].index_entries[packet]
        start, size = entry.pos, entry.size
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * size)
    with pytest.raises(UnreadableVideo, match="damaged"):
        read_through()
