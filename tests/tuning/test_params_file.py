import shutil

import pytest

from actorlab.config.settings import RECIPES, load_settings
from actorlab.core.errors import UserError
from actorlab.pipeline.scaffold import recipe_names
from actorlab.runtime.params_file import write_params


@pytest.mark.parametrize("recipe", recipe_names())
def test_only_the_line_of_the_value_changes(recipe, tmp_path):
    path = shutil.copy(RECIPES / f"{recipe}.yaml", tmp_path / "params.yaml")
    before = path.read_text()
    write_params(path, {"seed": 7})
    assert path.read_text() == before.replace("\nseed: 0\n", "\nseed: 7\n") != before


def test_a_file_from_windows_keeps_its_lines(tmp_path):
    (path := tmp_path / "params.yaml").write_bytes(before := b"# Mine.\r\nseed: 0  # any\r\n\r\ntrain:\r\n  lr: 1\r\n")
    write_params(path, {"seed": 7})
    assert path.read_bytes() == before.replace(b"0", b"7")


def test_comments_stay_and_missing_sections_are_made(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(
        "# Mine.\nclip:\n  size:  # in pixels\n    - 8  # least\n    - 16\n\n# How long.\ntrain:\n  lr: 0.1  # high\n"
    )
    write_params(path, {"clip.size": [32, 48], "train.lr": 1e-5, "action.bank.block": "average"})
    settings = load_settings(path)
    assert (settings.clip.size, settings.train.lr, settings.action.bank.block) == ((32, 48), 1e-5, "average")
    assert all(f"# {words}" in path.read_text() for words in ("Mine.", "in pixels", "least", "How long.", "high"))


def test_a_new_key_stays_in_its_section_and_the_indent_is_kept(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text("clip:\n    frames: 4\n\n# How long.\ntrain:\n    steps: 5\n")
    write_params(path, {"clip.size": 32})
    assert path.read_text() == "clip:\n    size: 32\n    frames: 4\n\n# How long.\ntrain:\n    steps: 5\n"


def test_a_value_that_an_anchor_shares_is_not_changed_for_both(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(before := "train: &schedule {steps: 5}\ndetector: {train: *schedule}\n")
    with pytest.raises(UserError, match=r"by hand: train\.steps=9"):
        write_params(path, {"train.steps": 9})
    assert path.read_text() == before
