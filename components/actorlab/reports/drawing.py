"""Labels drawn on a keyframe."""

import base64
import io
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, cycle, islice

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from actorlab.core.paths import StoragePath
from actorlab.data.geometry import intersection
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.video.clips import FULL_FRAME
from actorlab.video.store import open_stored

COLOURS = ("yellow", "cyan", "violet", "lime", "orange", "white")
SURROUNDINGS = 2.5  # a close-up is this many times the size of its box


def draw_people(picture: np.ndarray, people: pd.DataFrame) -> Image.Image:
    """Each row's box, with its `actions`."""
    labels = [list(actions) if pd.api.types.is_list_like(actions) else [] for actions in people.actions]
    return draw_boxes(Image.fromarray(picture), people[BOX].to_numpy(float), cycle(COLOURS), labels)


def draw_boxes(
    image: Image.Image, boxes: np.ndarray, colours: Iterable[str], labels: Iterable[list[str]] = ()
) -> Image.Image:
    """Each of a box's labels is a line of text. They go where they hide the least of those drawn before."""
    pen = ImageDraw.Draw(image)
    corners = np.sort(boxes.clip(0, 1).reshape(-1, 2, 2) * [image.width - 1, image.height - 1], axis=1).round()
    outlined = list(zip(corners.reshape(-1, 4).tolist(), colours, strict=False))
    for box, colour in outlined:
        pen.rectangle(box, outline=colour, width=max(1, image.height // 150))
    plates = np.empty((0, 4))
    for ((left, top, _, bottom), colour), lines in zip(outlined, labels, strict=False):
        if not lines:
            continue
        plate = _plate(tuple(lines), colour, image.height // 36)
        width, height = plate.size
        x = max(0, min(left, image.width - width))
        tops = np.clip([top - height, bottom, top - 2 * height, bottom + height], 0, max(0, image.height - height))
        places = np.array([[x, y, x + width, y + height] for y in tops])
        plates = np.vstack([plates, places[intersection(places[:, None], plates).sum(axis=1).argmin()]])
        image.paste(plate, (int(x), int(plates[-1, 1])))
    return image


def thumbnail(
    entry: StoragePath, seconds: float, people: pd.DataFrame, longest_side: int, focus: np.ndarray = FULL_FRAME
) -> str:
    """A stored frame with these boxes on it, each in its `colour` if it has one, as a JPEG in base64.

    It closes in on the box `focus`, if that is small.
    """
    image = Image.fromarray(next(open_stored(entry).rgb_frames([seconds])))
    extent = float(np.clip(SURROUNDINGS * (focus[2:] - focus[:2]).max(), 0.1, 1))
    corner = ((focus[:2] + focus[2:] - extent) / 2).clip(0, 1 - extent)
    width, height = (max(1, round(side * longest_side / max(image.size))) for side in image.size)
    window = np.concatenate([corner, (corner + extent).clip(0, 1)]) * np.tile(image.size, 2)
    boxes = (people[BOX].to_numpy(float) - np.tile(corner, 2)) / extent
    colours = np.array(people.get("colour", list(islice(cycle(COLOURS), len(people)))))
    shown = intersection(boxes, FULL_FRAME) > 0
    jpeg = io.BytesIO()
    draw_boxes(image.resize((width, height), box=tuple(window)), boxes[shown], colours[shown]).save(
        jpeg, "JPEG", subsampling=0
    )
    return base64.b64encode(jpeg.getvalue()).decode()


@lru_cache(maxsize=1024)
def _plate(lines: tuple[str, ...], colour: str, size: int) -> Image.Image:
    """Black lines of text on a coloured rectangle. A video shows the same few over and over."""
    from actorlab.reports.text import text_mask  # here, as matplotlib is slow to import

    masks = [text_mask(line, size) for line in lines]
    plate = Image.new("RGB", (max(mask.width for mask in masks) + 4, sum(mask.height for mask in masks)), colour)
    for mask, top in zip(masks, accumulate((mask.height for mask in masks), initial=0), strict=False):
        plate.paste("black", (2, top), mask)
    return plate


def spread_over_videos(keyframes: pd.DataFrame, count: int) -> list[tuple[str, float]]:
    """The first few, from different videos where there are enough."""
    order = np.argsort(keyframes.groupby("video").cumcount(), kind="stable")[:count]
    return list(keyframes[KEYFRAME].iloc[order].itertuples(index=False, name=None))
