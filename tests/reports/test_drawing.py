"""Class names in any script, as previews and rendered videos draw them."""

import numpy as np
import pytest
from PIL import Image

from actorlab.reports.drawing import draw_boxes
from actorlab.reports.text import text_mask

# Two words of the same length in each script, which a font without it would draw as the same boxes.
PAIRS = {
    "Chinese": ("跑步", "坐下"),
    "Japanese": ("はしる", "すわる"),
    "Korean": ("달리기", "앉는다"),
    "Thai": ("นั่ง", "นิ่ง"),
    "Arabic": ("يجلس", "يركض"),
    "Hebrew": ("יושב", "עומד"),
    "Hindi": ("बैठना", "सोचना"),
    "Khmer": ("រត់", "ដើរ"),
    "Amharic": ("መሮጥ", "መቆም"),
}


def inked(text):
    """The width and height of the ink at a size of 40."""
    left, top, right, bottom = text_mask(text, 40).getbbox()
    return right - left, bottom - top


@pytest.mark.parametrize("script", PAIRS)
def test_each_script_has_its_own_glyphs(script):
    box = np.array([[0.1, 0.5, 0.3, 0.9]])
    first, second = (draw_boxes(Image.new("RGB", (200, 100)), box, ["white"], [[word]]) for word in PAIRS[script])
    assert first.tobytes() != second.tobytes()
    assert all(inked(word)[0] < 50 * len(word) for word in PAIRS[script])  # a character's code is far wider


def test_arabic_letters_join_and_run_from_right_to_left():
    columns = np.asarray(text_mask("سلسبيل", 40)).any(axis=0)
    assert np.count_nonzero(np.diff(np.flatnonzero(columns)) > 1) == 0
    ink = np.asarray(text_mask("\u0627 سسس", 40))  # the tall letter alef comes first
    assert ink[ink.any(axis=1).argmax()].argmax() > 0.8 * ink.shape[1]


def test_a_thai_tone_mark_sits_above_the_vowel():
    assert inked("นิ่ง")[1] >= inked("นิง")[1] + 5


def test_a_character_that_no_font_has_is_drawn_as_its_code():
    assert text_mask("\U000e0fff", 20).tobytes() == text_mask("[U+E0FFF]", 20).tobytes()
