"""Models that score actions by their descriptions. Most tests use a tiny, random X-CLIP and SigLIP."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tiny import ROOT, action_task, fit, joined_backbone, sample_settings

from actorlab.core.errors import UserError
from actorlab.data.classes import rename_classes
from actorlab.inference.bundle import Bundle
from actorlab.models.action.batches import ActionBatch, ActorIndex, CropInputs
from actorlab.models.action.init_checkpoint import InitCheckpoint
from actorlab.models.action.model import ActionModel
from actorlab.models.action.task import TrainInputs
from actorlab.models.action.zero_shot import OTHER_ACTIONS, TEMPLATE, read_phrases
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.models.weights import save_model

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
        (["--actions", "run", "action.exclusive=[sit, stand]"], "action.exclusive names"),
        (["--actions", "walk left", "clip.test_flip=true"], "would mislabel"),
        (["--actions", "run", "action.start_from=other"], "no bank, memory or start_from"),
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
    assert trained.network.classifier.weight.any(dim=1).tolist() == [True] * len(prepared.dataset.classes) + [False]
    if not multi_label:
        np.testing.assert_allclose(after.sum(axis=1), 1)
        bundle = Bundle(trained, None, None, dict.fromkeys(trained.card.classes, 0.1), {})
        assert bundle.decide(np.array([[0.3, 0, 0, 0, 0.7]])).tolist() == [[False] * 4 + [True]]


def test_a_class_is_trained_if_extra_data_or_a_mirror_has_an_example(make, tiny, prepared, tmp_path):
    def untrained(main, *overrides, **inputs):
        settings = sample_settings(*tiny, *overrides, recipe="default")
        start = InitCheckpoint.open(tmp_path / "words", settings.action)
        inputs = TrainInputs(ROOT, tmp_path, start, **inputs)
        return settings.model_card(replace(prepared, dataset=main), inputs).untrained_classes

    make("--actions", "falling,walk right")
    main = rename_classes(prepared.dataset, {"walk right": None})
    extra = replace(prepared, dataset=rename_classes(prepared.dataset, {"jump": "falling"}))
    mirror = "train.views=2", "clip.flip=true", "clip.flip_swaps=[[walk left, walk right]]"
    assert untrained(main) == ("falling", "walk right")
    assert untrained(main, *mirror) == ("falling",)
    assert untrained(main, extras={"more": extra}) == ()


def test_a_tuned_backbone_drops_such_a_class_and_says_so(make, tiny, prepared, tmp_path, capsys):
    make("--actions", "falling,jump")
    tuned = "action.backbone.frozen_stages=0", "action.standardise=false"
    task, _ = action_task(prepared, *tiny, *tuned, recipe="default", start=tmp_path / "words")
    assert task.card.classes == tuple(prepared.dataset.classes)
    assert "The dataset lacks falling" in capsys.readouterr().err


def test_the_learned_gain_survives_a_new_class(make, tiny, prepared, tmp_path):
    make("--actions", "jump")
    model = ActionModel.load(tmp_path / "words")
    model.network.zero_shot.gain.data[:] = 0.125
    save_model(model.network, model.card, "model.json", tmp_path / "words")
    task, _ = action_task(prepared, *tiny, *SHORT, recipe="default", start=tmp_path / "words")
    assert task.build_model().zero_shot.gain.item() == 0.125


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("action.phrases={jmup: jumping}", r"action.phrases names \['jmup'\]"),
        ("clip.flip=true", "should be at least 1 for clip.flip"),
        ("action.backbone.members.siglip.frame=2", "Did you mean action.backbone.members.siglip.frames"),
        ("action.backbone.members.train={}", "cannot be called train"),
    ],
)
def test_mistakes_in_a_training(tiny, prepared, setting, message):
    with pytest.raises(UserError, match=message):
        action_task(prepared, *tiny, setting, recipe="default")
