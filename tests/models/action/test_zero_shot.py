"""Models that score actions by their descriptions. Most tests use a tiny, random X-CLIP and SigLIP."""

import numpy as np
import pytest
import torch
import transformers
from tiny import action_task, fit, joined_backbone

from actorlab.core.errors import UserError
from actorlab.data.classes import rename_classes
from actorlab.models.action.batches import ActionBatch, ActorIndex, CropInputs
from actorlab.models.action.model import ActionModel
from actorlab.models.action.zero_shot import OTHER_ACTIONS, TEMPLATE, read_phrases
from actorlab.models.detection.sources import ground_truth_boxes

SHORT = "train.epochs=null", "train.steps=5", "train.warmup_steps=0", "train.precision=fp32", "train.every=2"


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    return tmp_path_factory.mktemp("towers")


@pytest.fixture(scope="module")
def tiny(towers):
    """The settings that make the default recipe tiny."""
    return joined_backbone(towers), "action.backbone.frozen_stages=all", "clip.frames=4", "clip.size=32"


@pytest.fixture
def make(command, tiny, tmp_path):
    def zero_shot(*arguments):
        return command("zero-shot", "--out", tmp_path / "words", *tiny, *arguments)

    return zero_shot


@torch.no_grad()
def test_scores_are_the_softmax_of_transformers_own_similarities(make, towers, tmp_path):
    assert make("--actions", "Falling_over, running,").code == 0
    model = ActionModel.load(tmp_path / "words")
    clips = torch.randint(256, (2, 4, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    logits, _ = model.network(
        ActionBatch(CropInputs(clips), ActorIndex(torch.arange(2), torch.zeros(2), torch.ones(2), 1))
    )

    pixels = ((clips / 255 - torch.tensor([0.5, 0.4, 0.3])) / 0.25).permute(0, 1, 4, 2, 3)
    sentences = [TEMPLATE.format(phrase) for phrase in ("falling over", "running", *OTHER_ACTIONS)]
    xclip, siglip = (transformers.AutoModel.from_pretrained(towers / name) for name in ("xclip", "siglip"))
    tokens = transformers.AutoTokenizer.from_pretrained(towers / "xclip")(
        sentences, padding="max_length", max_length=77
    )
    frames = siglip.get_image_features(pixels[:, [1, 3]].flatten(0, 1)).pooler_output.unflatten(0, (2, 2))
    videos = xclip.get_video_features(pixels).pooler_output, (frames / frames.norm(dim=2, keepdim=True)).mean(1)
    texts = (one.get_text_features(torch.tensor(tokens.input_ids)).pooler_output for one in (xclip, siglip))
    similarities = sum(50 * torch.cosine_similarity(v[:, None], t, dim=2) for v, t in zip(videos, texts, strict=True))
    is_rival = model.network.zero_shot.is_rival
    torch.testing.assert_close(logits.sigmoid(), similarities[:, is_rival].softmax(1)[:, :2], atol=1e-4, rtol=1e-3)
    assert model.card.classes == ("Falling_over", "running")
    assert not is_rival[2 + OTHER_ACTIONS.index("running")] and is_rival.sum() > 10
    assert not [name for name in model.network.state_dict() if "text_" in name]


@pytest.mark.parametrize(
    "text",
    [
        "fall: [falling, lying on the floor]\nrun: running\nwave:\n",
        "\ufeff# Phrases\r\n\r\nfall:\r\n  - A person falling.\r\n  - someone lying on the floor\r\n"
        "run: Running\r\nwave: []",
        '{"fall": ["falling", "falling", "lying  on the floor"], "run": ["running"], "wave": null}',
    ],
)
def test_a_file_gives_each_class_its_phrases(make, tmp_path, text):
    (tmp_path / "phrases.yaml").write_bytes(text.encode())
    assert make("--phrases", tmp_path / "phrases.yaml").code == 0
    wanted = {"fall": ("falling", "lying on the floor"), "run": ("running",), "wave": ("wave",)}
    assert ActionModel.load(tmp_path / "words").card.zero_shot.phrases == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [("- fall\n- run", "not a mapping from each class"), ("fall: a\nfall: b", "duplicate key"), ("", "is empty")],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "phrases.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_phrases(tmp_path / "phrases.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--actions", " , "], "Name the classes"),
        (["--actions", "run,Run"], "both described as 'run'"),
        (["--actions", "run " * 30], "77 tokens at most"),
        (["action.phrases={run: ' '}"], "cannot be empty"),
        (["--actions", "run", "action.actor=roi"], "needs `actor: crop`"),
        (["--actions", "run", "action.backbone={frozen_stages: all}"], "kind xclip or siglip"),
        (["--actions", "run", "clip.frames=8"], "reads 4 frames, not 8"),
    ],
)
def test_mistakes(make, tmp_path, arguments, message):
    result = make(*arguments)
    assert (result.code, message in result.err, (tmp_path / "words").exists()) == (2, True, False), result.err


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("multi_label", [True, False])
def test_a_class_with_no_labels_keeps_its_scores_through_a_training(make, tiny, prepared, tmp_path, multi_label):
    make("--actions", "falling,jump")
    if not multi_label:
        dataset = rename_classes(prepared.dataset, dict.fromkeys(prepared.dataset.classes[4:]))
        prepared = type(prepared)(dataset.with_manifest(multi_label=False), prepared.entries)
    trained = fit(*action_task(prepared, *tiny, *SHORT, recipe="default", start=tmp_path / "words"), tmp_path)
    assert trained.card.classes == (*prepared.dataset.classes, "falling")
    assert trained.card.untrained_classes == ("falling",)

    make("--actions", ",".join(trained.card.classes), "--out", tmp_path / "all")
    people, words = ground_truth_boxes(prepared.dataset)[:8], ActionModel.load(tmp_path / "all")
    words = ActionModel.of(words.card.model_copy(update={"full_precision": True}), words.network.state_dict())
    before, after = (model.probabilities(people, prepared.entries) for model in (words, trained))
    np.testing.assert_allclose(after[:, -1], before[:, -1], rtol=1e-3)
    assert np.abs(after - before)[:, :-1].max(0).min() > 0.001


def test_a_training_does_not_lose_such_a_class_in_silence(make, tiny, prepared, tmp_path):
    make("--actions", "falling,jump")
    tuned = "action.backbone.frozen_stages=0", "action.standardise=false"
    with pytest.raises(UserError, match=r"No training video shows \['falling'\]"):
        action_task(prepared, *tiny, *tuned, recipe="default", start=tmp_path / "words")
    with pytest.raises(UserError, match=r"action.phrases names \['jmup'\]"):
        action_task(prepared, *tiny, "action.phrases={jmup: jumping}", recipe="default")
