"""HTML pages that need no network, in which users' text stays text."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined


def write_page(folder: Path, template: str, **values: object) -> None:
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    (folder / "index.html").write_text(pages.get_template(template).render(**values), encoding="utf-8")
