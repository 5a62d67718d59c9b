"""Making a workspace from the checkout's own files."""

from importlib.resources import files
from pathlib import Path

from ruamel.yaml import YAML

from actorlab.core.errors import UserError
from actorlab.runtime.layout import VERSION_FILE, code_version, run_tool

RECIPES = Path(str(files("actorlab.config.recipes")))
TEMPLATE = Path(__file__).with_name("template")
COPIES = {"MLproject": "MLproject", "gitignore": ".gitignore", "dvcignore": ".dvcignore", "dvcconfig": ".dvc/config"}
LAUNCHED = ("prepare", "train_detector", "propose", "bank", "train_action", "evaluate", "register", "sweep", "promote")
LAUNCHER = '''#!/usr/bin/env python3
"""Runs the installed flow, for `python` and `ray job submit`."""

import sys

from actorlab.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "{flow}".replace("_", "-"))
    main()
'''


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def create_workspace(root: Path, recipe: str) -> None:
    if recipe not in recipe_names():
        raise UserError(f"There is no recipe called {recipe}. Choose from: {', '.join(recipe_names())}.")
    contents = {
        "params.yaml": (RECIPES / f"{recipe}.yaml").read_text(),
        VERSION_FILE: code_version() + "\n",
        **{target: (TEMPLATE / source).read_text() for source, target in COPIES.items()},
        **{f"flows/{flow}.py": LAUNCHER.format(flow=flow) for flow in LAUNCHED},
    }
    if taken := [name for name in [*contents, "dvc.yaml", ".dvc"] if (root / name).exists()]:
        raise UserError(f"{root} already has {', '.join(taken)}. Choose a new or empty folder.")
    root.mkdir(parents=True, exist_ok=True)
    new_repository = not (root / ".git").exists()
    run_tool(root, "git", "init", "--quiet", *(["--initial-branch=main"] if new_repository else []))
    run_tool(root, "dvc", "init", "--quiet")
    (root / "flows").mkdir(exist_ok=True)
    for name, text in contents.items():
        (root / name).write_text(text)
    for flow in LAUNCHED:
        (root / "flows" / f"{flow}.py").chmod(0o755)
    _write_pipeline(root / "dvc.yaml")
    if new_repository:  # so that the first run has a commit to record
        run_tool(root, "git", "add", "--force", "dvc.yaml", *contents)
        identity = ["-c", "user.name=actorlab", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        run_tool(root, "git", *identity, "commit", "--quiet", "--message", f"Start from the {recipe} recipe")


def _write_pipeline(path: Path) -> None:
    """The checkout's stages depend on its source; a workspace's depend on the installed version."""
    yaml = YAML()
    pipeline = yaml.load(TEMPLATE / "dvc.yaml")
    for stage in pipeline["stages"].values():
        inputs = [name for name in stage["deps"] if not name.startswith(("components/", "flows/"))]
        stage["deps"] = [*inputs, VERSION_FILE]
    yaml.dump(pipeline, path)
