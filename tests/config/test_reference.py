from tiny import ROOT

from actorlab.config.reference import INTRODUCTION, documented_fields, render_page
from actorlab.config.settings import Settings

FIELDS = dict(documented_fields(Settings))


def test_the_committed_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == render_page(), "Run `make docs`."


def test_every_key_is_on_the_page_with_a_description():
    keys = Settings(propose={"members": {"NAME": {"file": "boxes.csv"}}}).flat()
    assert {*keys, "rescore.places[].mask", "rescore.company[].reach"} <= set(FIELDS)
    assert [key for key, field in FIELDS.items() if not (field.description or "").endswith(".")] == []


def test_every_recipe_is_on_the_page():
    recipes = [path.stem for path in (ROOT / "components/actorlab/config/recipes").glob("*.yaml")]
    assert recipes
    assert [name for name in recipes if f"`{name}`" not in INTRODUCTION] == []
