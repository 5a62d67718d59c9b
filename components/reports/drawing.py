"""Labels drawn on a keyframe."""

import base64
import io
from collections.abc import Iterable
from itertools import cycle, repeat
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from actorlab.components.data.tables import BOX, KEYFRAME
from actorlab.components.video.reader import open_stored

COLOURS = ("yellow", "cyan", "magenta", "lime", "orange", "white")


def draw_people(picture: np.ndarray, people: pd.DataFrame, named: bool = True) -> Image.Image:
    """Each row's box, in its `colour` if it has one. If `named`, its `actions` go above it, or else inside."""
    names = people.actions if named else repeat(None)
    return draw_boxes(
        Image.fromarray(picture), people[BOX].to_numpy(float), people.get("colour", cycle(COLOURS)), names
    )


def draw_boxes(
    image: Image.Image, boxes: np.ndarray, colours: Iterable[str], labels: Iterable[Iterable[str] | None]
) -> Image.Image:
    """Each of a box's labels is a line of text."""
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(9, image.height // 40))
    boxes = boxes.clip(0, 1) * np.tile([image.width - 1, image.height - 1], 2)
    for box, colour, actions in zip(boxes.round(), colours, labels, strict=False):
        left, top, right, bottom = np.sort(box.reshape(2, 2), axis=0).ravel().tolist()
        pen.rectangle(
            (left, top, right, bottom), outline=colour, width=max(1 if actions is not None else 2, image.height // 240)
        )
        if isinstance(actions, Iterable):
            text = "\n".join(actions)
            *_, width, height = pen.textbbox((0, 0), text, font, spacing=0, stroke_width=1)
            corner = max(0, min(left, image.width - width)), top - height if top >= height else top + 2
            pen.text(corner, text, colour, font, spacing=0, stroke_width=1, stroke_fill="black")
    return image


def thumbnail(entry: Path, seconds: float, people: pd.DataFrame, longest_side: int) -> str:
    """A stored frame with these boxes on it, as a JPEG in base64."""
    image = Image.fromarray(next(open_stored(entry).pictures([seconds])))
    scale = longest_side / max(image.size)
    resized = np.asarray(image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale)))))
    jpeg = io.BytesIO()
    draw_people(resized, people, named=False).save(jpeg, "JPEG", subsampling=0)
    return base64.b64encode(jpeg.getvalue()).decode()


def spread_over_videos(keyframes: pd.DataFrame, count: int) -> list[tuple[str, float]]:
    """The first few, from different videos where there are enough."""
    order = np.argsort(keyframes.groupby("video").cumcount(), kind="stable")[:count]
    return list(keyframes[KEYFRAME].iloc[order].itertuples(index=False, name=None))
