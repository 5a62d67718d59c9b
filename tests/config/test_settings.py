import json
import re

import pytest
from ruamel.yaml import YAML
from tiny import ROOT, sample_settings

from actorlab.config.settings import RECIPES, Settings, load_settings, settings_from
from actorlab.core.artifacts import read_card
from actorlab.core.errors import UserError
from actorlab.core.section import fingerprint
from actorlab.models.action.card import ModelCard
from actorlab.pipeline.scaffold import recipe_names

PIPELINE = YAML(typ="safe").load(ROOT / "dvc.yaml")["stages"]


def test_overrides_in_both_spellings():
    settings = sample_settings(
        "train.lr=1e-4", "--clip.flip", "false", "--train.drop_at=[3, 5]", "train.schedule=steps", "name=2024"
    )
    assert (settings.train.lr, settings.clip.flip, settings.train.drop_at) == (1e-4, False, (3, 5))
    assert (settings.name, settings.train.batch_of) == ("2024", "clips")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.stpes=3", "train.stpes: no such setting. Did you mean train.steps"),
        ("lr=3", "Did you mean train.lr"),
        ("trian.steps=3", "Did you mean train.steps"),
        ("train.steps=many", "train.steps: .*integer.* not 'many'"),
        ("train.lr=.nan", "train.lr: .*finite"),
        ("clip.size=33", "clip.size.*multiple of 2"),
        ("train.drop_at=[5]", "only with `schedule: steps`"),
        ("detector.members.far.network.stage=1", "Did you mean detector.members.far.network.stages"),
        ("detector.network.strides=[4, 16]", "consecutive powers of two"),
        ("detector.members={../up: {}}", "should match pattern"),
        ("propose.members.near.wieght=2", "Did you mean propose.members.near.weight"),
        ("propose.members.nera.weight=2", "nera is not in detector.members"),
        ("propose.members.near.file=boxes.csv", "takes no model or file"),
        ("action.bank.block=average propose.every=2", "propose.every must be 1"),
        ("action.interaction.blocks=P train.batch_of=boxes", "batch_of must be clips"),
        ("action.hidden=[64, 0]", "action.hidden: .*greater than 0"),
        ("clip.test_growth=[-1, 1]", "clip.test_growth: .*greater than 0"),
        ("detector.members.far.train={schedule: steps, drop_at: [0]}", "members.far.train.drop_at: .*greater than 0"),
        ("detector.pictures.short_sides=[1]", "at least 16 pixels"),
        ("action.backbone.temporal_kernels=[0, 1, 1, 1, 1]", "must be odd"),
        ("action.exclusive=[stand]", "at least two"),
        ("action.exclusive=[stand, stand]", "listed once"),
        ("evaluate.classes=[]", "at least one class"),
        ("action.backbone.name=''", "should not be empty"),
        ("rescore.places=[{action: stand, ground: [' ']}]", "should not be empty"),
        ("rescore.company=[{together: a, alone: a}]", "should differ"),
        ("promote.max_class_drop=5", "at most 1"),
        ("sweep.space={train.lr: [0.1, 0.1]}", "each value once"),
        ("train.extra_data={other: true}", "should be a number"),
        ("sweep={search: random, space: {train.lr: {low: false, high: true}}}", "should be a number"),
        ("train.steps", "key=value"),
        ("clip.flip_swaps=[[a", "not valid YAML"),
    ],
)
def test_mistakes(argument, message):
    with pytest.raises(UserError, match=message):
        sample_settings(*re.split(r" (?=\w+\.\w+=)", argument))


def test_no_numeric_setting_takes_a_boolean():
    def is_number(value):
        return isinstance(value, int | float) and not isinstance(value, bool)

    defaults = Settings().flat()
    wrong = {key: "true" for key, value in defaults.items() if is_number(value)}
    wrong |= dict.fromkeys(("train.workers", "train.detected", "propose.threshold", "promote.max_latency_ms"), "true")
    lists = {key: value for key, value in defaults.items() if isinstance(value, list) and any(map(is_number, value))}
    wrong |= {key: json.dumps([True, *value[1:]]) for key, value in lists.items()}
    assert len(wrong) > 80
    for key, text in wrong.items():
        with pytest.raises(UserError, match=f"  {key}"):
            settings_from({}, [f"{key}={text}"])
    assert settings_from({}, ["action.backbone={kind: custom, options: {deep: true, label: ''}}"])


def test_a_card_opens_with_values_that_are_now_refused(tmp_path):
    """Version 0.1 trained with these."""
    stored = {"clip": {"test_growth": [0, 0]}, "action": {"hidden": [0], "exclusive": ["sit"], "start_from": ""}}
    (tmp_path / "model.json").write_text(json.dumps({"format_version": 1, "classes": ["sit"], **stored}))
    card = read_card(ModelCard, tmp_path / "model.json")
    assert (card.clip.test_growth, card.action.hidden) == ((0, 0), (0,))


def test_a_member_differs_only_where_it_says():
    members = sample_settings("detector.pictures.flip=false", "detector.members.far.train.lr=0.5").detector.members
    assert [
        (one.pictures.flip, one.pictures.test_short_side, one.train.lr, one.train.steps) for one in members.values()
    ] == [
        (False, 132, 0.003, 600),
        (False, 108, 0.5, 600),
    ]


@pytest.mark.parametrize("recipe", recipe_names())
def test_recipes_are_valid_and_have_every_section_that_dvc_reads(recipe):
    load_settings(RECIPES / f"{recipe}.yaml")
    written = YAML(typ="safe").load(RECIPES / f"{recipe}.yaml")
    assert set(written) - {"sweep"} == {section for stage in PIPELINE.values() for section in stage.get("params", ())}


@pytest.mark.parametrize("obstacle", ["action.actor=roi", "clip.size=[16, 32]", "train.zero=3"])
def test_compiling_is_refused_where_it_would_be_ignored(obstacle):
    assert sample_settings("train.compile=true").train.compile
    with pytest.raises(UserError, match=r"train\.compile needs"):
        sample_settings("train.compile=true", obstacle)


@pytest.mark.parametrize(
    "address",
    [
        "https://me:hunter2@example.com/weights.pt",
        "https://bucket.s3.amazonaws.com/weights.pt?X-Amz-Expires=60&X-Amz-Signature=hunter2",
        "https://example.blob.core.windows.net/weights.pt?sig=hunter2",
    ],
)
def test_a_secret_is_refused_and_not_repeated(address):
    with pytest.raises(UserError, match=r"action\.start_from has a password or a signature") as error:
        sample_settings(f"action.start_from={address}")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("tree", "whole", "reduced"),
    [
        ({}, "9afb12ae7745fe66e6638f1d", "287a8d09fd01f0e0e23f5b42"),
        (
            {"train": {"micro_batch": 4}, "detector": {"members": {"a": {}, "b": {"train": {"micro_batch": 3}}}}},
            "a6c261c6de20bf7f800e2d94",
            "ed0564d693a92669d9571038",
        ),
    ],
)
def test_settings_keep_the_fingerprints_by_which_version_0_1_named_its_results(tree, whole, reduced):
    settings = settings_from(tree, ())
    assert (fingerprint(settings.train, settings.detector), fingerprint(settings.for_fingerprint())) == (whole, reduced)
