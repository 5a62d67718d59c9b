"""Drawing boxes and their labels on frames."""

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
CLOSE_UP_SCALE = 2.5  # a close-up is this many times the size of its box


def draw_people(picture: np.ndarray, people: pd.DataFrame) -> Image.Image:
    """Draw each row's box and its `actions` on an RGB image of (height, width, 3)."""
    labels = [list(actions) if pd.api.types.is_list_like(actions) else [] for actions in people.actions]
    return draw_boxes(Image.fromarray(picture), people[BOX].to_numpy(float), cycle(COLOURS), labels)


def draw_boxes(
    image: Image.Image, boxes: np.ndarray, colours: Iterable[str], labels: Iterable[list[str]] = ()
) -> Image.Image:
    """Draw `boxes`, of (boxes, 4) in fractions of the image, on `image` in place, and return it.

    Each of a box's labels is a line of text. They are placed where they hide the least of the labels drawn before.
    """
    draw = ImageDraw.Draw(image)
    corners = np.sort(boxes.clip(0, 1).reshape(-1, 2, 2) * [image.width - 1, image.height - 1], axis=1).round()
    outlined = list(zip(corners.reshape(-1, 4).tolist(), colours, strict=False))
    for box, colour in outlined:
        draw.rectangle(box, outline=colour, width=max(1, image.height // 150))
    occupied = np.empty((0, 4))
    for ((left, top, _, bottom), colour), lines in zip(outlined, labels, strict=False):
        if not lines:
            continue
        label = _label_image(tuple(lines), colour, image.height // 36)
        width, height = label.size
        x = max(0, min(left, image.width - width))
        tops = np.clip([top - height, bottom, top - 2 * height, bottom + height], 0, max(0, image.height - height))
        candidates = np.array([[x, y, x + width, y + height] for y in tops])
        occupied = np.vstack([occupied, candidates[intersection(candidates[:, None], occupied).sum(axis=1).argmin()]])
        image.paste(label, (int(x), int(occupied[-1, 1])))
    return image


def thumbnail(
    entry: StoragePath, seconds: float, people: pd.DataFrame, longest_side: int, focus: np.ndarray = FULL_FRAME
) -> str:
    """Return a stored frame with these boxes on it, as a JPEG in base64.

    Each box is drawn in its `colour`, if the table has that column. If the box `focus` is small, the image zooms in on
    it.
    """
    image = Image.fromarray(next(open_stored(entry).rgb_frames([seconds])))
    extent = float(np.clip(CLOSE_UP_SCALE * (focus[2:] - focus[:2]).max(), 0.1, 1))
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
def _label_image(lines: tuple[str, ...], colour: str, size: int) -> Image.Image:
    """Render black text on a coloured rectangle. It is cached, because a video repeats the same few labels."""
    from actorlab.reports.text import text_mask  # here, as matplotlib is slow to import

    masks = [text_mask(line, size) for line in lines]
    label = Image.new("RGB", (max(mask.width for mask in masks) + 4, sum(mask.height for mask in masks)), colour)
    for mask, top in zip(masks, accumulate((mask.height for mask in masks), initial=0), strict=False):
        label.paste("black", (2, top), mask)
    return label


def spread_over_videos(keyframes: pd.DataFrame, count: int) -> list[tuple[str, float]]:
    """Return the first `count` keyframes, taking them from different videos where there are enough."""
    order = np.argsort(keyframes.groupby("video").cumcount(), kind="stable")[:count]
    return list(keyframes[KEYFRAME].iloc[order].itertuples(index=False, name=None))
