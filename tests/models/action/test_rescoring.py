import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

from actorlab.core.errors import UserError
from actorlab.models.action.rescoring import Rescorer, RescoreSettings, read_mask
from actorlab.video.store import open_stored

CLASSES = ["climb", "together", "alone"]
# Two who stand close on the left, one on the right, and someone at the first one's place a second later.
PEOPLE = pd.DataFrame(
    {"video": "train-00", "seconds": [0.5, 0.5, 0.5, 1.5], "x1": [0.1, 0.25, 0.8, 0.1], "y1": 0.2, "y2": 0.6}
)
PEOPLE["x2"] = PEOPLE.x1 + 0.1
HALVES = np.full((4, 3), 0.5)


def save_mask(path, mode="L", paint=255, blank=0):
    """The lower left, which is under the feet, and not behind the bodies, of those on the left."""
    image = Image.new(mode, (64, 48), blank)
    image.paste(paint, (0, 28, 32, 48))
    image.save(path)
    return path


def rescored(rescorer, entries=None):
    return rescorer.apply(HALVES, rescorer.evidence(PEOPLE, lambda video: open_stored(entries[video])))


def test_a_mask_raises_an_action_and_is_saved_with_the_rules(tmp_path):
    save_mask(tmp_path / "stairs.png")
    rules = [
        {"action": "climb", "mask": "stairs.png", "strength": np.log(3)},
        {"action": "alone", "mask": "stairs.png", "strength": -9, "videos": "yard*"},
    ]
    Rescorer(RescoreSettings(places=rules), CLASSES, tmp_path).save(tmp_path / "saved")
    (tmp_path / "stairs.png").unlink()
    assert rescored(Rescorer.load(tmp_path / "saved", CLASSES)).T.ravel() == pytest.approx(
        [0.75, 0.75, 0.5, 0.75] + [0.5] * 8
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jpg", {}),
        ("a.png", {"paint": 1}),
        ("a.png", {"mode": "RGB", "paint": (0, 0, 200)}),
        ("a.png", {"mode": "RGBA", "paint": (0, 0, 0, 255)}),
    ],
)
def test_masks_as_people_save_them(tmp_path, name, options):
    assert np.array_equal(
        read_mask(save_mask(tmp_path / name, **options)), read_mask(save_mask(tmp_path / "clean.png"))
    )


def test_a_lone_persons_score_moves_to_alone(tmp_path):
    settings = RescoreSettings(company=[{"together": "together", "alone": "alone", "strength": 0.5}])
    assert rescored(Rescorer(settings, CLASSES, tmp_path))[:, 1:].tolist() == [[0.5, 0.5]] * 2 + [[0.25, 0.75]] * 2


def test_strengths_are_fitted_and_a_useless_rule_stays_off(tmp_path):
    save_mask(tmp_path / "stairs.png")
    places, company = [{"action": "climb", "mask": "stairs.png"}], [{"together": "together", "alone": "alone"}]
    rescorer = Rescorer(RescoreSettings(places=places, company=company), CLASSES, tmp_path)
    effects = rescorer.fit(
        HALVES, rescorer.evidence(PEOPLE, None), lambda probabilities: float(probabilities[0, 0] < 0.2)
    )
    assert effects == [("climb on stairs.png", -2, 3, 0, 1), ("together to alone", 0, 2, 1, 1)]
    assert [rule.strength for rule in rescorer.settings.rules] == [-2, 0]


def test_a_scene_model_by_class_name(prepared, tmp_path):
    """A real UperNet, tiny and untrained, to which everything is stairs."""
    backbone = transformers.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4])
    labels = {0: "wall", 1: "stairs, steps", 2: "floor;flooring"}
    model = transformers.UperNetForSemanticSegmentation(
        transformers.UperNetConfig(backbone_config=backbone, hidden_size=8, use_auxiliary_head=False, id2label=labels)
    )
    model.decode_head.classifier.bias.data = torch.tensor([0, 99.0, 0])
    model.save_pretrained(tmp_path / "ade")
    transformers.SegformerImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path / "ade")

    def rescorer(*grounds):
        rules = [
            {"action": action, "ground": [ground], "strength": 9}
            for action, ground in zip(CLASSES, grounds, strict=False)
        ]
        return Rescorer(RescoreSettings(places=rules, scene_model="ade"), CLASSES, tmp_path)

    with pytest.raises(UserError, match=r"no class \['lift'\]"):
        rescorer("lift")
    rescorer("Steps", "flooring").save(tmp_path / "saved")
    (tmp_path / "ade").rename(tmp_path / "gone")
    assert (
        rescored(Rescorer.load(tmp_path / "saved", CLASSES), prepared.entries).round(2).tolist() == [[1, 0.5, 0.5]] * 4
    )


def test_mistakes(tmp_path):
    save_mask(tmp_path / "blank.png", paint=0)
    (tmp_path / "text.png").write_text("stairs")
    for rule, message in [
        ({"action": "clmib", "mask": "blank.png"}, r"names \['clmib'\]"),
        ({"action": "climb", "mask": "blank.png"}, "marks none of the picture"),
        ({"action": "climb", "mask": "text.png"}, "Cannot read the mask"),
    ]:
        with pytest.raises(UserError, match=message):
            Rescorer(RescoreSettings(places=[rule]), CLASSES, tmp_path)


def test_a_pattern_of_videos_takes_a_name_or_the_end_of_a_path():
    rule = RescoreSettings(places=[{"action": "a", "mask": "m.png", "videos": "cam*/*"}]).places[0]
    videos = "cam1/a", "/srv/cam1/a", "/srv/cam1/old/a", "/srv/yard/a", "a"
    assert [rule.covers(video) for video in videos] == [True, True, False, False, False]
