"""Damaged recordings and clocks that jump: every frame that is kept is the right one, and the rest is named."""

from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from painted import damage, number_in, paint, write_video
from PIL import Image

from actorlab.video.media import FrameTooLarge, Media, UnreadableVideo
from actorlab.video.probe import EVERY_FRAME, estimate_size, probe
from actorlab.video.source import open_source
from actorlab.video.timeline import GapCause, TimelineBuilder

DAMAGED, CUT_SHORT, NOT_RECORDED = GapCause
PLAIN = {"x264-params": "keyint=10:bframes=0:scenecut=0:qp=5"}
OPEN_GOP = {"x264-params": "open-gop=1:keyint=12:min-keyint=12:bframes=3:b-adapt=0:scenecut=0:qp=5"}
HEVC = {"codec": "libx265", "options": {"x265-params": "keyint=10:bframes=0:scenecut=0:qp=5:log-level=none"}}


def write(path, count=40, **encoding):
    """With a little noise, so that each frame fills several transport packets."""
    noise = np.random.default_rng(0)
    encoding = {"options": PLAIN, "rate": 10, "size": (64, 48)} | encoding
    return write_video(path, count, transform=lambda one: one ^ noise.integers(0, 16, one.shape, np.uint8), **encoding)


def read(path):
    """Each intact frame's number, time and pixels, and the gaps."""
    with open_source(Media(path)) as (source, _, decoded):
        frames = {
            (len(source.starts) - 1, round(source.starts[-1], 3)): frame.to_ndarray().tobytes() for frame in decoded
        }
        return frames, source.timeline()


def assert_only_gaps_are_lost(whole, path, most_lost):
    frames, timeline = read(path)
    assert frames.items() <= whole.items()
    assert {frame for frame in whole if timeline.gap_at(frame[1])} == whole.keys() - frames.keys()
    assert 0 < len(whole) - len(frames) <= most_lost
    return timeline.gaps


@pytest.mark.parametrize("packet", [0, 13, 39])
def test_damage_lasts_until_the_next_keyframe(tmp_path, packet):
    whole, _ = read(path := write(tmp_path / "hall.mp4"))
    gaps = assert_only_gaps_are_lost(whole, damage(path, packet), 10)
    assert gaps == ((packet / 10, packet // 10 + 1, DAMAGED),)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("open-gop.mkv", {"options": OPEN_GOP}),
        ("b-frames.avi", {"codec": "mpeg4", "options": {"bf": "2", "g": "12", "qmax": "2"}}),
    ],
)
def test_frames_that_are_shown_before_their_damaged_reference_are_lost_too(tmp_path, name, encoding):
    whole, _ = read(path := write(tmp_path / name, **encoding))
    content = path.read_bytes()
    for packet in range(5, 24):
        path.write_bytes(content)
        assert_only_gaps_are_lost(whole, damage(path, packet), 18)


@pytest.mark.parametrize("encoding", [{}, HEVC])
def test_a_transport_stream_that_lost_a_packet_or_its_end(tmp_path, encoding):
    whole, _ = read(path := write(tmp_path / "hall.ts", **encoding))
    content = path.read_bytes()
    with av.open(path) as container:
        positions = [packet.pos for packet in container.demux()]
    for frame in (10, 14):
        path.write_bytes(content[: positions[frame] + 188] + content[positions[frame] + 2 * 188 :])
        assert assert_only_gaps_are_lost(whole, path, 10) == ((frame / 10, 2, DAMAGED),)
    path.write_bytes(content[:-300])
    assert assert_only_gaps_are_lost(whole, path, 1) == ((3.9, 4, DAMAGED),)


def test_damage_that_the_hevc_decoder_only_logs(tmp_path):
    whole, _ = read(path := write(tmp_path / "hall.mp4", **HEVC))
    content = path.read_bytes()
    with av.open(path) as container:
        start = container.streams.video[0].index_entries[10].pos
    for at in range(start + 100, start + 900, 100):
        path.write_bytes(content[:at] + b"\xff" * 200 + content[at + 200 :])
        assert assert_only_gaps_are_lost(whole, path, 10) == ((1, 2, DAMAGED),)
    intact = write(tmp_path / "sound.mp4", **HEVC)
    with ThreadPoolExecutor(4) as pool:
        gaps = pool.map(lambda one: len(probe(Media(one), EVERY_FRAME).gaps), [path, intact] * 4)
    assert list(gaps) == [1, 0] * 4


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.avi"])
def test_a_file_that_is_cut_short_has_a_gap_until_its_stated_end(tmp_path, name):
    whole, _ = read(
        path := write(tmp_path / name, container_options={"movflags": "faststart"} if "mp4" in name else {})
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    (gap,) = assert_only_gaps_are_lost(whole, path, 20)
    assert (gap.end, gap.cause, probe(Media(path), 0).gaps) == (4, CUT_SHORT, (gap,))


@pytest.mark.parametrize("name", ["jump.mp4", "jump.mkv", "jump.ts"])
def test_a_clock_that_jumps_leaves_a_gap_and_no_clip_crosses_it(tmp_path, store, name):
    millis = [100 * n + 300_000 * (n >= 20) for n in range(40)]
    video = store(path := write_video(tmp_path / name, 40, rate=10, millis=millis))
    assert video.timeline.gaps == ((2, 302, NOT_RECORDED),)
    assert [number_in(picture) for picture in video.rgb_frames([1.9, 3, 301, 302, 302.5])] == [19, 19, 20, 20, 25]
    assert estimate_size(Media(path))[1] < 4


def test_an_mpeg_clock_that_wraps_or_goes_back_plays_on(tmp_path):
    parts = [
        write(tmp_path / "part.ts", 20, container_options={"output_ts_offset": str(offset)}).read_bytes()
        for offset in (2**33 / 90_000 - 1, 1000, 0)
    ]
    for content, duration in ((parts[0], 2), (parts[1] + parts[2], 4)):
        (tmp_path / "hall.ts").write_bytes(content)
        frames, timeline = read(tmp_path / "hall.ts")
        assert (list(frames), timeline.gaps) == ([(n, n / 10) for n in range(10 * duration)], ())


def test_a_folder_of_frames_has_a_gap_for_its_unreadable_pictures(tmp_path, store):
    for number in range(6):
        Image.fromarray(paint(number)).save(path := tmp_path / f"{number}.png")
        if number in (1, 2, 5):
            path.write_bytes(path.read_bytes()[:100])
    video = store(Media(tmp_path, fps=2))
    assert video.timeline.gaps == ((0.5, 1.5, DAMAGED), (2.5, 3, DAMAGED))
    assert [number_in(picture) for picture in video.rgb_frames([0, 1.5, 2])] == [0, 3, 4]


def test_an_unknown_codec_is_unreadable(tmp_path):
    path = write(tmp_path / "a.avi", codec="mpeg4", options={})
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"ZZZZ"))
    with pytest.raises(UnreadableVideo, match="no decoder"):
        read(path)


def timeline_of(stamps):
    builder = TimelineBuilder("matroska", 0, 0)
    for number, stamp in enumerate(stamps):
        builder.add(stamp, 0.1, 0, lambda number=number: stamps[number + 1 : number + 4])
    return builder.timeline()


@given(st.lists(st.tuples(st.sampled_from([0.5, 1, 4, 10, 600]), st.integers(4, 8)), min_size=1, max_size=4))
def test_a_time_lapse_has_no_gaps_though_its_rate_changes(runs):
    stamps = np.cumsum([0, *(step for step, count in runs for _ in range(count))]).tolist()
    assert timeline_of(stamps).gaps == ()


@given(st.lists(st.floats(0.01, 4.9), min_size=1, max_size=20))
def test_a_variable_rate_has_no_gaps(steps):
    assert timeline_of(np.cumsum([0, *steps]).tolist()).gaps == ()


@pytest.mark.parametrize(
    ("stamps", "starts", "gaps"),
    [
        ([0, 1, 2, 900, 4, 5], [0, 1, 2, 3, 4, 5], []),
        ([0, 1, 2, -900, 4, 5], [0, 1, 2, 3, 4, 5], []),
        ([0, 900, 901, 902], [0, 900, 901, 902], [(0.1, 900)]),
        ([0, 1, 2, 900], [0, 1, 2, 900], [(3, 900)]),
        ([0, 1, 2, 500, 900, 901, 902], [0, 1, 2, 500, 900, 901, 902], [(3, 500), (501, 900)]),
        ([0, 10, 20, 900, 910], [0, 10, 20, 900, 910], [(30, 900)]),
        ([0, 0.25, 0.5, 60, 120, 180], [0, 0.25, 0.5, 60, 120, 180], [(0.75, 60), (60.25, 120), (120.25, 180)]),
    ],
)
def test_stray_timestamps_and_jumps_at_either_end(stamps, starts, gaps):
    timeline = timeline_of(stamps)
    assert (timeline.starts.tolist(), [gap[:2] for gap in timeline.gaps]) == (starts, gaps)


def test_two_frames_that_are_months_apart_have_a_gap_and_three_are_a_time_lapse(tmp_path):
    jump = write_video(tmp_path / "jump.mkv", 2, millis=[0, 10**10])
    assert [(gap.end, gap.cause) for gap in read(jump)[1].gaps] == [(10**7, NOT_RECORDED)]
    lapse = write_video(tmp_path / "lapse.mkv", 3, millis=[0, 10**9, 2 * 10**9])
    assert (read(lapse)[1].gaps, estimate_size(Media(lapse))[1]) == ((), pytest.approx(2 * 10**6))


def test_the_limit_on_pixels_holds_for_every_frame(tmp_path):
    parts = [write(tmp_path / "part.ts", 5, size=size).read_bytes() for size in ((64, 48), (96, 64))]
    (path := tmp_path / "growing.ts").write_bytes(b"".join(parts))
    assert len(probe(Media(path, max_pixels=96 * 64), EVERY_FRAME).timeline.starts) == 10
    with pytest.raises(FrameTooLarge, match="6,144 pixels"):
        probe(Media(path, max_pixels=64 * 48), EVERY_FRAME)
