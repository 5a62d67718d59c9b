"""Making a workspace, and keeping its generated files up to date: dvc.yaml, the launchers and the link to the code."""

import logging
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from actorlab.config.settings import RECIPES, load_settings
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.pipeline.dvc_file import SYNC_STAGE, render_dvc_file
from actorlab.pipeline.stages import STAGES
from actorlab.runtime.dvc.repo import load_stage, open_repo
from actorlab.runtime.environment import job_has_working_dir
from actorlab.runtime.layout import CODE_LINK, PACKAGE, VERSION_FILE, code_version, is_outdated, locked

TEMPLATE = Path(__file__).with_name("template")
COPIES = {"gitignore": ".gitignore", "dvcignore": ".dvcignore", "dvcconfig": ".dvc/config"}
JOBS = (*STAGES, "sweep", "promote", "run")  # the commands that have a launcher and an MLproject entry point
LAUNCHER = '''#!/usr/bin/env python3
"""Runs `actorlab {command}`, for `python` and `ray job submit`."""

import sys

from actorlab.cli.main import main

if __name__ == "__main__":
    main(["{command}", *sys.argv[1:]])
'''
VERSION1_LAUNCHER = '''#!/usr/bin/env python3
"""Runs the installed flow, for `python` and `ray job submit`."""

from actorlab.flows.{name} import {name}
from actorlab.flows.launch import launch

if __name__ == "__main__":
    launch({name})
'''
MLPROJECT = "# mlflow run . -e train-action --env-manager local -P train.steps=100\nname: actorlab\n\nentry_points:\n"

log = logging.getLogger(__name__)


def recipe_names() -> list[str]:
    """Return the names of the recipes that come with the package."""
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def create_workspace(root: Path, recipe: str) -> None:
    """Make a git and DVC repository with a recipe as its params.yaml."""
    if recipe not in recipe_names():
        raise UserError(f"There is no recipe called {recipe}. Choose from: {', '.join(recipe_names())}.")
    contents = {
        "params.yaml": (RECIPES / f"{recipe}.yaml").read_text(),
        "MLproject": MLPROJECT + "".join(f"  {job}:\n    command: actorlab {job}\n" for job in JOBS),
        VERSION_FILE: code_version() + "\n",
        **{target: (TEMPLATE / source).read_text() for source, target in COPIES.items()},
    }
    names = [*contents, "dvc.yaml", *map(_launcher_path, JOBS)]
    if taken := [name for name in [*names, ".dvc"] if (root / name).exists()]:
        raise UserError(f"{root} already has {', '.join(taken)}. Choose a new or empty folder.")
    root.mkdir(parents=True, exist_ok=True)
    root, is_new_repository = root.resolve(), not (root / ".git").exists()
    _git(root, "init", "--quiet", *(["--initial-branch=main"] if is_new_repository else []))
    with open_repo(root, create=True):
        for name, text in contents.items():
            (root / name).write_text(text)
    sync_workspace(root)
    with open_repo(root) as repo, load_stage(repo, SYNC_STAGE).recording():
        pass
    if is_new_repository:  # so that the first run has a commit to record
        _git(root, "add", "--force", "dvc.lock", *names)
        identity = ["-c", "user.name=actorlab", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        _git(root, *identity, "commit", "--quiet", "--message", f"Start from the {recipe} recipe")


def sync_workspace(root: Path) -> None:
    """Rewrite what the installed code or params.yaml has outdated. A job's or a read-only folder is left as it is."""
    if job_has_working_dir() or not os.access(root, os.W_OK):
        return
    settings = None
    with suppress(UserError):  # a command that needs the settings reports their mistakes
        settings = load_settings(root / "params.yaml")
    with locked(root, "sync"):
        existing = (root / "dvc.yaml").read_text() if (root / "dvc.yaml").exists() else None
        _write_if_changed(root / "dvc.yaml", render_dvc_file(existing, settings, root))
        if is_outdated(root):
            _write_launchers(root)
            _link_code(root)
            if (root / VERSION_FILE).exists():
                _write_if_changed(root / VERSION_FILE, code_version() + "\n")


def _write_launchers(root: Path) -> None:
    for job in JOBS:
        path = root / _launcher_path(job)
        if not path.exists() or path.read_text() == VERSION1_LAUNCHER.format(name=path.stem):
            _write_if_changed(path, LAUNCHER.format(command=job))
            path.chmod(0o755)
        elif "actorlab.flows" in path.read_text():
            log.warning(
                "%s imports actorlab.flows, which no longer exists. Edit it to be like the other launchers.", path
            )


def _launcher_path(job: str) -> str:
    return f"flows/{job.replace('-', '_')}.py"


def _link_code(root: Path) -> None:
    link = root / CODE_LINK
    if link.is_dir() and not link.is_symlink():  # the workspace was copied by a tool that follows links
        shutil.rmtree(link)
    link.parent.mkdir(exist_ok=True)
    # A relative link still leads to a package inside the workspace after that is moved or copied.
    moves_along = PACKAGE.is_relative_to(root) and not link.parent.is_symlink()
    with atomic_write(link) as draft:
        try:
            draft.symlink_to(PACKAGE.relative_to(link.parent, walk_up=True) if moves_along else PACKAGE)
        except OSError:  # SMB and FAT have no links
            shutil.copytree(PACKAGE, draft, ignore=shutil.ignore_patterns("__pycache__"))


def _write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        with atomic_write(path) as draft:
            draft.write_text(text)


def _git(root: Path, *arguments: str) -> None:
    if subprocess.run(["git", *arguments], cwd=root).returncode:
        raise UserError(f"`git {' '.join(arguments)}` failed in {root}; its own message is above.")
