"""Fixtures that run actorlab as a user would."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
from installing import copy_of_checkout, install, wheel_of
from servers import outward_requests

# Addresses, and what importing actorlab or training in this process has set.
NOT_INHERITED = "RAY_", "MLFLOW_", "ACTORLAB_", "AWS_", "DVC_", "GX_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "GLOO_"
FORKING = Path(__file__).with_name("forking")


class Shell:
    """Runs commands in a folder as a user would, with the environment activated and nothing else set."""

    def __init__(self, root, **environment):
        self.root = root
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",  # the demo downloads no weights
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "RAY_USAGE_STATS_ENABLED": "0",
            **environment,
        }

    @property
    def cold(self):
        """The same folder, without the fork server: for tests of how processes start, and of how they die."""
        shell = Shell(self.root)
        shell.environment = {name: value for name, value in self.environment.items() if name != "FORK_SERVER"}
        return shell

    def copy(self, folder):
        """A shell in a copy of this workspace."""
        shell = Shell(shutil.copytree(self.root, folder, dirs_exist_ok=True))
        shell.environment = self.environment.copy()
        return shell

    def start(self, *command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # pytest may be in the background
        return subprocess.Popen(list(map(str, command)), cwd=self.root, env=self.environment, **options)

    def __call__(self, *command, code=0):
        with self.start(*command) as process:
            try:
                output, _ = process.communicate(timeout=2400)
            finally:
                process.kill()
        assert process.returncode == code, output
        return output

    def repro(self):
        """The stages that ran."""
        return re.findall(r"Running stage '(.*)'", self("dvc", "repro"))

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.root}/mlflow.db")

    def runs(self, flow):
        """Latest first."""
        experiments = [experiment.experiment_id for experiment in self.mlflow.search_experiments()]
        return self.mlflow.search_runs(experiments, f"tags.`actorlab.flow` = '{flow}'")


@pytest.fixture(scope="session")
def shell_in():
    return Shell


@pytest.fixture(scope="session")
def forking():
    """Variables with which commands and Ray's workers are forked from a server, and so need not import for seconds."""
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        command = sys.executable, "-u", FORKING / "fork_server.py", folder
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=folder, env=Shell(folder).environment, **pipes) as server:
            assert "Ready\n" in server.stdout
            yield {"FORK_SERVER": f"{folder}/socket", "PYTHONPATH": str(FORKING)}


@pytest.fixture(scope="session")
def unused_workspace(small_sample, forking, tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("unused"), **forking)
    shell("actorlab", "init", ".", "--recipe", "sample")
    shell("cp", "-r", small_sample, "data")
    shell("dvc", "add", "data")
    shell.edit("params.yaml", "steps: 1000", "steps: 20")
    shell.edit("params.yaml", "validation: 0.2", "validation: 0.25")  # one of the three groups
    return shell


@pytest.fixture(scope="session")
def new_workspace(unused_workspace, tmp_path_factory):
    """Makes workspaces that hold the small sample and train for a few steps. Their commands are forked."""

    @cache
    def prepared_workspace():
        shell = unused_workspace.copy(tmp_path_factory.mktemp("prepared"))
        shell("dvc", "repro", "prepare")
        return shell

    def new_workspace(members=False, prepared=True):
        shell = (prepared_workspace() if prepared else unused_workspace).copy(tmp_path_factory.mktemp("a workspace"))
        if not members:
            shell.edit("params.yaml", "boxes: detector", "boxes: truth")
            shell.edit("params.yaml", "    near: {}\n    far:", "    # near: {}\n    # far:")
        return shell

    return new_workspace


@pytest.fixture(scope="session")
def checkout_copy(tmp_path_factory):
    return copy_of_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="session")
def wheel(checkout_copy):
    return wheel_of(checkout_copy)


@pytest.fixture(scope="session")
def demo(shell_in, wheel, tmp_path_factory):
    """From the wheel, in a folder where a user has packages with the names of ours."""
    shell = shell_in(tmp_path_factory.mktemp("demo"))
    programs = install(wheel, tmp_path_factory.mktemp("environment"))
    path = shell.environment["PATH"] = f"{programs}{os.pathsep}{shell.environment['PATH']}"
    for name in ("flows", "components"):
        (shell.root / name).mkdir()
        (shell.root / name / "__init__.py").write_text("raise SystemExit('This is not actorlab.')")
    with outward_requests() as (proxies, shell.calls_home):
        user = shell_in(shell.root, PATH=path, **proxies)
        # As on a user's machine: these libraries keep quiet when they see a test, or CI.
        for name in ("MLFLOW_DISABLE_TELEMETRY", "RAY_USAGE_STATS_ENABLED", "PYTEST_CURRENT_TEST", "CI"):
            user.environment.pop(name, None)
        shell.printed = user("actorlab", "demo", ".")
    shell.metrics = json.loads((shell.root / "reports/val/metrics.json").read_text())
    return shell
