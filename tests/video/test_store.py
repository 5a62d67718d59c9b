"""The frame read for a time is the frame that a player shows then."""

from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from painted import RED, copy_stream, number_in, paint, write_video
from PIL import Image

from actorlab.video.clips import crop_clip
from actorlab.video.media import Media, UnreadableVideo
from actorlab.video.probe import probe_videos
from actorlab.video.store import MAX_SIDE, RUN_FRAMES, SequentialVideo, StoredVideo, locate_frames

WHOLE = np.array([[0.0, 0.0, 1.0, 1.0]])
OPEN_GOP = {"x264-params": "open-gop=1:keyint=12:min-keyint=12:bframes=3:b-adapt=0:scenecut=0"}


def assert_shows(video, seconds, numbers):
    """Both readers, asked in a shuffled order."""
    order = np.random.default_rng(0).permutation(len(seconds))
    seconds, numbers = np.asarray(seconds)[order], np.asarray(numbers)[order].tolist()
    assert [number_in(frame) for frame in crop_clip(video, seconds, WHOLE, (64, 64), flip=False)[0]] == numbers
    assert [number_in(picture) for picture in video.rgb_frames(seconds)] == numbers


def assert_plays(video, numbers, rate=25):
    """Each frame is there from its first moment until just before the next."""
    starts = np.arange(len(numbers)) / rate
    assert_shows(video, np.concatenate([starts, starts + 0.9 / rate]), [*numbers, *numbers])
    assert video.timeline.duration == pytest.approx(len(numbers) / rate, abs=2e-3)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("h264.mp4", {}),
        ("open-gop.mp4", {"options": OPEN_GOP}),
        ("hevc.mp4", {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none"}}),
        ("vp9.webm", {"codec": "libvpx-vp9", "options": {"cpu-used": "8"}}),
        ("mpeg4-b-frames.avi", {"codec": "mpeg4", "options": {"bf": "2", "g": "12"}}),
        ("h264-b-frames.avi", {"options": OPEN_GOP}),
        ("h264.ts", {"options": OPEN_GOP, "container_options": {"output_ts_offset": "1000"}}),
        ("mpeg2.ts", {"codec": "mpeg2video", "options": {"bf": "2"}}),
        ("camera.mxf", {"codec": "mpeg2video"}),
        ("recorder.asf", {"codec": "wmv2"}),
        ("raw.h264", {"rate": 15}),
        ("raw.hevc", {"codec": "libx265", "rate": 30, "options": {"x265-params": "log-level=none"}}),
        ("ntsc.mkv", {"rate": Fraction(30000, 1001)}),
        ("ten-bits.mkv", {"pix_fmt": "yuv420p10le"}),
        ("odd.mkv", {"codec": "ffv1", "size": (131, 97), "pix_fmt": "yuv444p"}),
        ("odd.webm", {"codec": "libvpx-vp9", "size": (129, 95), "options": {"cpu-used": "8"}}),
    ],
)
def test_every_frame_is_found_by_time(tmp_path, store, name, encoding):
    video = store(write_video(tmp_path / name, **encoding))
    assert_plays(video, range(70), float(encoding.get("rate", 25)))
    width, height = encoding.get("size", (128, 96))
    probed = probe_videos({name: Media(tmp_path / name)}, {})[0][name]
    assert (probed.width, probed.height) == (width, height)
    assert probed.duration == pytest.approx(video.timeline.duration, abs=0.1)
    assert next(video.rgb_frames([0])).shape == (height, width, 3)


@pytest.mark.parametrize("count", [1, 2, 31, 32, 33, 34])
def test_any_length(tmp_path, store, count):
    assert_plays(store(write_video(tmp_path / "short.mp4", count)), range(count))


def test_a_program_stream_in_which_few_frames_have_a_timestamp(tmp_path, store):
    assert_plays(store(write_video(tmp_path / "disc.vob", 30, codec="mpeg2video", options={"bf": "2"})), range(30))


def test_trimmed_by_stream_copy(tmp_path, store):
    whole = write_video(tmp_path / "whole.mp4")
    assert_plays(store(copy_stream(whole, tmp_path / "trimmed.mp4", start_seconds=17 / 25)), range(17, 70))


def test_recording_that_begins_between_keyframes(tmp_path, store):
    whole = write_video(tmp_path / "whole.ts", options={"x264-params": "keyint=12:bframes=0:scenecut=0"})
    assert_plays(store(copy_stream(whole, tmp_path / "late.ts", skip_packets=5)), range(12, 70))


def test_recordings_joined_end_to_end(tmp_path, store):
    joined = tmp_path / "joined.ts"
    joined.write_bytes(write_video(tmp_path / "part.ts", 30).read_bytes() * 2)
    assert_plays(store(joined), [*range(30), *range(30)])


@pytest.mark.parametrize("name", ["variable.mp4", "variable.mkv"])
def test_variable_rate(tmp_path, store, name):
    millis = np.cumsum([0, *np.random.default_rng(1).choice([10, 33, 40, 500], 69)])
    video = store(write_video(tmp_path / name, millis=millis.tolist()))
    assert_shows(video, millis / 1000, range(70))
    assert_shows(video, (millis[1:] - 3) / 1000, range(69))


def test_the_clock_starts_with_the_sound(tmp_path, store):
    path = tmp_path / "late-picture.mkv"
    with av.open(write_video(tmp_path / "silent.mp4")) as silent, av.open(path, "w") as both:
        picture = both.add_stream_from_template(silent.streams.video[0])
        sound = both.add_stream("pcm_s16le", rate=8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), format="s16", layout="mono")
        samples.sample_rate, samples.pts = 8000, 0
        both.mux(sound.encode(samples))
        for packet in filter(lambda packet: packet.size, silent.demux()):
            second = round(1 / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + second, packet.dts + second, picture
            both.mux(packet)
    assert_shows(store(path), [0.5, 1.0, 1.2], [0, 0, 5])


@pytest.mark.parametrize(("quarter_turns", "mirror"), [(1, False), (2, False), (3, False), (0, True), (1, True)])
def test_rotation(tmp_path, store, quarter_turns, mirror):
    path = write_video(
        tmp_path / "phone.mp4",
        8,
        transform=lambda picture: np.rot90(picture[:, ::-1] if mirror else picture, -quarter_turns),
        configure=lambda stream: stream.set_display_rotation(90 * quarter_turns, hflip=mirror),
    )
    video = store(path)
    assert (video.width, video.height) == (128, 96)
    assert_plays(video, range(8))


def test_pixels_become_square(tmp_path, store):
    def widen(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    video = store(write_video(tmp_path / "anamorphic.mp4", 4, configure=widen))
    assert (video.width, video.height) == (192, 96)


def test_only_larger_videos_shrink(tmp_path, store):
    path = write_video(tmp_path / "large.mp4", 4)
    assert store(path, max_short_side=48).width == 64
    assert store(path, max_short_side=480).width == 128


@pytest.mark.parametrize("colorspace", ["ITU601", "ITU709"])
@pytest.mark.parametrize("color_range", ["MPEG", "JPEG"])
def test_colours(tmp_path, store, colorspace, color_range):
    tags = f"colormatrix={'bt709' if colorspace == 'ITU709' else 'smpte170m'}"
    tags += f":fullrange={'on' if color_range == 'JPEG' else 'off'}"
    colours = {"dst_colorspace": colorspace, "dst_color_range": color_range}
    video = store(write_video(tmp_path / "red.mp4", 2, colours=colours, options={"x264-params": tags}))
    assert next(video.rgb_frames([0]))[72, 32].tolist() == pytest.approx(RED, abs=4)
    assert crop_clip(video, np.zeros(1), WHOLE, (64, 64), flip=False)[0, 0, 48, 16].tolist() == pytest.approx(
        RED, abs=4
    )


@pytest.mark.parametrize(
    ("size", "colorspace"), [((1280, 32), "ITU709"), ((32, 720), "ITU709"), ((768, 576), "ITU601")]
)
def test_untagged_colours_go_by_the_size(tmp_path, store, size, colorspace):
    path = write_video(
        tmp_path / "untagged.y4m", 1, codec="rawvideo", size=size, colours={"dst_colorspace": colorspace}
    )
    assert next(store(path).rgb_frames([0]))[size[1] * 3 // 4, size[0] // 4].tolist() == pytest.approx(RED, abs=4)


def pq(nits):
    powered = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * powered) / (1 + 2392 / 128 * powered)) ** (2523 / 32)


def hlg(nits):
    scene = (nits / 1000) ** (1 / 1.2)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(abs(12 * scene - 0.28466892)) + 0.55991073)


@pytest.mark.parametrize(("transfer", "signal"), [("smpte2084", pq), ("arib-std-b67", hlg)])
def test_hdr_looks_like_its_sdr_original_and_keeps_highlights_apart(tmp_path, store, transfer, signal):
    colours = np.array([(200, 90, 60), (70, 160, 90), (80, 90, 200), (40, 40, 40), (128, 128, 128), (225, 225, 225)])
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
    on_sdr_display = (0.0562 + 0.9438 * colours / 255) ** 2.4 - 0.001  # BT.1886, with a contrast of 1000
    nits = np.vstack([203 * on_sdr_display @ to_bt2020.T, [[203] * 3, [400] * 3]])
    picture = (signal(nits) * 65535).astype(np.uint16).repeat(16, axis=0)[None].repeat(32, axis=0)
    tags = f"colorprim=bt2020:colormatrix=bt2020nc:transfer={transfer}:qp=1"
    with av.open(tmp_path / "hdr.mkv", "w") as container:
        stream = container.add_stream("libx264", options={"x264-params": tags})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 128, 32, "yuv420p10le"
        frame = av.VideoFrame.from_ndarray(picture, format="rgb48le")
        frame = frame.reformat(format="yuv420p10le", dst_colorspace="BT2020", dst_color_range="MPEG")
        container.mux([*stream.encode(frame), *stream.encode()])
    seen = next(store(tmp_path / "hdr.mkv").rgb_frames([0]))[16, 8::16]
    assert seen[:6] == pytest.approx(colours, abs=5)
    assert 240 < seen[6, 1] < seen[7, 1] < 255


@pytest.mark.parametrize("side", [96, 100, 128, 144])
def test_the_two_readers_give_the_same_pixels(tmp_path, store, side):
    video = store(write_video(tmp_path / "square.mp4", 40, size=(side, side)))
    seconds = video.timeline.starts
    fast = crop_clip(video, seconds, WHOLE, (side, side), flip=False)[0].astype(int)
    difference = np.abs(fast - np.stack(list(video.rgb_frames(seconds))))
    assert difference.mean() < 1.5  # OpenCV and FFmpeg round and clip colours differently
    assert difference.max() < 24
    assert np.abs(fast - np.stack([paint(n, side, side) for n in range(40)])).mean() < 3


@pytest.mark.parametrize("count", [1, 33, 150])
def test_clips_in_order_share_frames_and_are_the_same(tmp_path, store, monkeypatch, count):
    first, second = (store(write_video(tmp_path / f"{n}.mp4", count, size=(64 + 16 * n, 48))) for n in range(2))
    clips = [(keyframe + np.arange(-32, 32, 2)) / 25 for keyframe in range(0, count, 15)]
    decoded, decode = [], StoredVideo._decode
    for video in (first, second):
        expected = [crop_clip(video, times, WHOLE, (16, 16), flip=False) for times in clips]
        with monkeypatch.context() as patch:
            patch.setattr(StoredVideo, "_decode", lambda *asked: decoded.extend(*asked[1]) or decode(*asked))
            found = [crop_clip(SequentialVideo(video.entry), times, WHOLE, (16, 16), flip=False) for times in clips]
        np.testing.assert_array_equal(found, expected)
    assert sorted(decoded) == sorted([*range(count)] * 2)


def test_a_picture_too_wide_for_the_codec_shrinks(tmp_path, store):
    Image.fromarray(paint(77, 10_000, 100)).save(tmp_path / "panorama.png")
    video = store(tmp_path / "panorama.png")
    assert (video.width, video.height) == (MAX_SIDE, 82)
    assert_shows(video, [0], [77])


def test_noise_is_stored_at_the_same_quality_throughout(tmp_path, store):
    """A rate control would make later frames coarser, and a cut between scenes would start a run of its own."""
    pictures = np.random.default_rng(0).integers(16, 235, (70, 96, 128, 1), np.uint8).repeat(3, axis=3)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"{number}.png")
    video = store(Media(tmp_path, fps=25))
    errors = np.abs(crop_clip(video, video.timeline.starts, WHOLE, (128, 96), flip=False)[0] - pictures.astype(int))
    assert errors.mean((1, 2, 3)).max() < 3


def test_times_outside_the_video_give_its_ends(tmp_path, store):
    assert_shows(store(write_video(tmp_path / "short.mp4", 10)), [-1, 99], [0, 9])


@given(st.integers(1, 200))
def test_every_frame_has_its_own_position(count):
    runs, positions = locate_frames(np.arange(count), count)
    assert sorted(positions) == list(range(count))
    assert ((positions - runs >= 0) & (positions - runs < RUN_FRAMES)).all()


@pytest.mark.parametrize(("movflags", "kept"), [("+faststart", 0), ("+faststart", 0.3), ("-faststart", 0.8)])
def test_a_cut_file_with_no_intact_frame_is_named_and_leaves_nothing(tmp_path, store, movflags, kept):
    path = write_video(tmp_path / "cut.mp4", container_options={"movflags": movflags})
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(UnreadableVideo, match=r"cut\.mp4.*cut short"):
        store(path)
    assert not list(tmp_path.glob("store/*"))


def test_playlist_cannot_open_other_files(tmp_path, store):
    write_video(tmp_path / "private.mp4", 2)
    playlist = tmp_path / "upload.mp4"
    playlist.write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(UnreadableVideo, match="not a video"):
        store(playlist)


def test_a_time_range_keeps_its_times(tmp_path, store):
    video = store(Media(write_video(tmp_path / "film.mp4"), start=1.02, end=2.0))
    assert len(video.timeline.starts) == 26
    assert_shows(video, [0, 1.02, 1.04, 1.5, 2.0, 2.5], [25, 25, 26, 37, 50, 50])


def test_a_folder_of_frames_and_a_still(tmp_path, store):
    folder = tmp_path / "frames"
    folder.mkdir()
    for number in range(12):
        Image.fromarray(paint(number)).save(folder / f"cam2_{number + 1}.png")
    assert_plays(store(Media(folder, fps=5)), range(12), rate=5)
    assert_shows(store(folder / "cam2_8.png"), [0], [7])
    Image.fromarray(paint(9)[..., 1].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert next(store(tmp_path / "deep.png").rgb_frames([0]))[72, 32].tolist() == pytest.approx([RED[1]] * 3, abs=3)
    with pytest.raises(UnreadableVideo, match="--fps"):
        store(folder)
    (folder / "cam2_5.png").unlink()
    with pytest.raises(UnreadableVideo, match=r"cam2_6\.png follows cam2_4\.png"):
        store(Media(folder, fps=5))
