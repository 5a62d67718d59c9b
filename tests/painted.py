"""Videos whose frames carry their own number, as a row of black and white bars."""

from fractions import Fraction

import av
import numpy as np

BITS = 8
RED = (200, 30, 30)


def paint(number, width=128, height=96):
    """Bars in the top half; below, a red patch on the left and a moving ramp on the right."""
    picture = np.empty((height, width, 3), np.uint8)
    picture[:] = (np.arange(width) + 2 * number)[None, :, None] % 128 + 64
    bit_of_column = np.arange(width) * BITS // width
    picture[: height // 2] = (number >> bit_of_column & 1)[None, :, None] * 255
    picture[height // 2 :, : width // 2] = RED
    return picture


def number_in(picture):
    height, width = picture.shape[:2]
    columns = (np.arange(BITS) * 2 + 1) * width // (2 * BITS)
    return int((picture[height // 4, columns, 1] > 128) @ (1 << np.arange(BITS)))


def write_video(
    path,
    count=70,
    *,
    codec="libx264",
    options=None,
    rate=25,
    millis=None,
    size=(128, 96),
    pix_fmt="yuv420p",
    transform=lambda picture: picture,
    configure=lambda stream: None,
    colours=None,
    container_options=None,
):
    """Frame n shows the number n, at n / rate seconds or at `millis[n]`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=container_options or {}) as container:
        stream = container.add_stream(codec, rate=rate, options=options or {})
        stream.cctx.height, stream.cctx.width = transform(paint(0, *size)).shape[:2]
        stream.cctx.pix_fmt, stream.cctx.bit_rate = pix_fmt, 1_000_000
        if millis is not None:
            stream.cctx.time_base = Fraction(1, 1000)
        configure(stream)
        for number in range(count):
            picture = np.ascontiguousarray(transform(paint(number, *size)))
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24").reformat(format=pix_fmt, **colours or {})
            frame.pts = number if millis is None else millis[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def copy_stream(source, target, *, skip_packets=0, start_seconds=0):
    """Remux without decoding, as `ffmpeg -ss ... -c copy` does: earlier frames get negative times."""
    with av.open(source) as reading, av.open(target, "w") as writing:
        stream = writing.add_stream_from_template(reading.streams.video[0])
        for packet in [packet for packet in reading.demux(video=0) if packet.size][skip_packets:]:
            shift = round(start_seconds / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            writing.mux(packet)
    return target


def damage(path, packet):
    """Overwrite the second half of one packet, which is counted in decoding order."""
    with av.open(path) as container:
        data = [bytes(one) for one in container.demux(video=0)][packet]
    content = path.read_bytes()
    assert content.count(data) == 1
    path.write_bytes(content.replace(data, data[: len(data) // 2].ljust(len(data), b"\0")))
    return path
