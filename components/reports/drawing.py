"""Labels drawn on a keyframe."""

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from actorlab.components.data.tables import BOX

COLOURS = ("yellow", "cyan", "magenta", "lime", "orange", "white")


def draw_people(picture: np.ndarray, people: pd.DataFrame, named: bool = True) -> Image.Image:
    """Each row's box and, if `named`, its `actions`: above it or, where there is no room, inside it."""
    image = Image.fromarray(picture)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(9, image.height // 40))
    boxes = people[BOX].to_numpy(float).clip(0, 1) * np.tile([image.width - 1, image.height - 1], 2)
    for number, (box, actions) in enumerate(zip(boxes.round(), people.actions, strict=True)):
        colour = COLOURS[number % len(COLOURS)]
        left, top, right, bottom = np.sort(box.reshape(2, 2), axis=0).ravel().tolist()
        pen.rectangle((left, top, right, bottom), outline=colour, width=max(1 if named else 2, image.height // 240))
        if named and pd.api.types.is_list_like(actions):
            text = "\n".join(actions)
            *_, width, height = pen.textbbox((0, 0), text, font, spacing=0, stroke_width=1)
            corner = max(0, min(left, image.width - width)), top - height if top >= height else top + 2
            pen.text(corner, text, colour, font, spacing=0, stroke_width=1, stroke_fill="black")
    return image
