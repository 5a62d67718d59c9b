"""Logging a command's settings, metrics and artefacts as a run in MLflow."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import mlflow
import requests
from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.time import get_current_time_millis

from actorlab.core.errors import UserError
from actorlab.core.section import fingerprint
from actorlab.runtime.environment import shared_storage
from actorlab.runtime.layout import LOCKS, code_version, locked, provenance
from actorlab.runtime.mlflow.store import ARTIFACTS, DATABASE, MLRUNS, connected, database_of, follow_move, tracking_uri
from actorlab.runtime.retry import retry
from actorlab.runtime.workspace import Workspace

MODEL_HASH = "actorlab.model_hash"
INPUTS_KEY = "actorlab.inputs"  # the key of the training's inputs, which its made-from.txt lists
FLOW = "actorlab.flow"
MEMBER = "actorlab.member"
FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # or its pages are those for language models
RESUMES = "actorlab.key"
LONGEST_NAME = 200  # MLflow allows a key 250 characters


def _is_outage(error: Exception) -> bool:
    if isinstance(error, MlflowException):
        return error.get_http_status_code() >= 500
    return isinstance(error, requests.ConnectionError | requests.Timeout)


retry_outages = retry("MLflow", _is_outage)


@dataclass(frozen=True)
class TrackedRun:
    """A run in MLflow. Its methods wait out an outage of the server."""

    client: MlflowClient
    id: str

    @retry_outages
    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log the metrics of one step."""
        now = get_current_time_millis()
        self.client.log_batch(self.id, [Metric(key, value, now, step) for key, value in metrics.items()])

    @retry_outages
    def tag(self, key: str, value: str) -> None:
        """Set a tag."""
        self.client.set_tag(self.id, key, value)

    @retry_outages
    def attach(self, folder: Path, name: str) -> None:
        """Log a folder as artefacts."""
        follow_move(self.client.tracking_uri)  # a command at another mount point may have used the store meanwhile
        self.client.log_artifacts(self.id, str(folder), name)

    @retry_outages
    def set_status(self, status: str) -> None:
        """End the run with this status, or open it again with `RUNNING`."""
        if status == "RUNNING":
            self.client.update_run(self.id, status)
        else:
            self.client.set_terminated(self.id, status)

    @retry_outages
    def start_child(self, name: str, params: Mapping[str, object], resuming: str | None = None) -> TrackedRun:
        """Start a run under this one, with its tags. Unlike MLflow's nested runs, several can be open at once."""
        parent, resuming = self.client.get_run(self.id), resuming or f"{self.id}-{name}"
        own = {"mlflow.parentRunId": self.id, "mlflow.runName": f"{parent.info.run_name} {name}", MEMBER: name}
        tags, experiment = parent.data.tags | own | {RESUMES: resuming}, parent.info.experiment_id
        run = _earlier(self.client, experiment, resuming) or self.client.create_run(experiment, tags=tags)
        new = [Param(key, str(value)) for key, value in params.items() if key not in run.data.params]
        self.client.log_batch(run.info.run_id, params=new, tags=[RunTag(*tag) for tag in own.items()])
        self.client.update_run(run.info.run_id, "RUNNING")
        return TrackedRun(self.client, run.info.run_id)

    @contextmanager
    def child(self, name: str, params: Mapping[str, object], resuming: str) -> Iterator[TrackedRun]:
        """Yield a run under this one, which ends with the block."""
        run = self.start_child(name, params, resuming)
        try:
            yield run
        except BaseException:
            self.client.set_terminated(run.id, "FAILED")
            raise
        run.set_status("FINISHED")

    def children(self) -> list[Run]:
        """Return the runs under this one."""
        experiment = self.client.get_run(self.id).info.experiment_id
        return mlflow.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{self.id}'", output_format="list")


@contextmanager
def tracked(workspace: Workspace, command: str, resuming: str | None = None) -> Iterator[TrackedRun]:
    """Yield a run with the settings, the commit and the data's hash. Under `mlflow run`, it is that command's run.

    Otherwise, if an earlier run was given the same `resuming`, that one is resumed.
    """
    tags = {
        FLOW: command,
        **provenance(workspace.root),
        "dvc.data_hash": workspace.data_version.hash,
        "actorlab.version": code_version(),
        **({RESUMES: resuming} if resuming else {}),
    }
    root, name = workspace.root, f"{workspace.settings.name}: {command}"
    with connected(root) as client, ExitStack() as alive, ExitStack() as running:
        experiment = None if "MLFLOW_RUN_ID" in os.environ else _experiment_id(client, root)
        earlier = _earlier(client, experiment, resuming) if resuming and experiment else None
        with locked(root, "runs"):  # so that no other command sees this run before its lock is held
            close_killed_runs(client, root)
            run_id = earlier.info.run_id if earlier else None
            run = running.enter_context(mlflow.start_run(run_id, experiment, run_name=name, tags=tags))
            alive.enter_context(FileLock(lock := _run_lock(root, run)))
            alive.callback(lock.unlink, missing_ok=True)
        given = run.data.params  # `mlflow run -P` has logged these, and MLflow refuses another spelling
        mlflow.log_params({key: value for key, value in workspace.settings.flat().items() if key not in given})
        yield TrackedRun(client, run.info.run_id)


def close_killed_runs(client: MlflowClient, root: Path) -> None:
    """End as KILLED each run whose process has died, and its children. A live process holds its run's lock.

    In a store that other workspaces share, only the runs that left a lock file in `root` are ours to judge.
    """
    is_own_store = database_of(tracking_uri(root)) == (root / DATABASE).resolve()
    if not is_own_store and not any((root / LOCKS).glob("run-*.lock")):
        return
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    for run in client.search_runs(experiments, f"attributes.status = 'RUNNING' and tags.`{FLOW}` like '%'"):
        lock, killed = _run_lock(root, run), TrackedRun(client, run.info.run_id)
        if MEMBER not in run.data.tags and (is_own_store or lock.exists()):
            with suppress(Timeout), FileLock(lock, blocking=False):
                for one in (*killed.children(), client.get_run(killed.id)):  # it may have ended since the search
                    if one.info.status == "RUNNING":
                        client.set_terminated(one.info.run_id, "KILLED")
                lock.unlink(missing_ok=True)


def training_run(client: MlflowClient, model_hash: str) -> Run | None:
    """Return the latest run that made this model. DVC's outputs hold no run id, so the weights are the link."""
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    query = f"tags.`{MODEL_HASH}` = '{model_hash}' and tags.`{FLOW}` like 'train-%'"
    return next(iter(client.search_runs(experiments, query, max_results=1)), None)


def experiment_name() -> str:
    """Return the name of the experiment that runs are logged to."""
    return os.environ.get("MLFLOW_EXPERIMENT_NAME", "actorlab")


def metric_names(names: Iterable[str]) -> dict[str, str]:
    """Return for each name a distinct one that MLflow accepts as the last part of a metric's key.

    MLflow refuses most punctuation and all combining marks, and reads slashes and dots as a path, so these become `_`.
    A name ends in its hash if it loses more than ASCII punctuation, or would equal another but for case.
    """
    plain = {name: "".join(one if one.isalnum() or one in " -" else "_" for one in name) for name in names}
    counts = Counter(text.casefold() for text in plain.values())

    def is_ambiguous(name: str, text: str) -> bool:
        loses_marks = any(not one.isascii() and not one.isalnum() for one in name)
        return loses_marks or len(text) > LONGEST_NAME or counts[text.casefold()] > 1

    return {
        name: f"{text[:LONGEST_NAME]}-{fingerprint(name)[:8]}" if is_ambiguous(name, text) else text
        for name, text in plain.items()
    }


def _run_lock(root: Path, run: Run) -> Path:
    return root / LOCKS / f"run-{run.info.run_id}.lock"


def _earlier(client: MlflowClient, experiment: str, resuming: str) -> Run | None:
    return next(iter(client.search_runs([experiment], f"tags.`{RESUMES}` = '{resuming}'", max_results=1)), None)


def _experiment_id(client: MlflowClient, root: Path) -> str:
    name = experiment_name()
    if experiment := client.get_experiment_by_name(name):
        if experiment.lifecycle_stage == "deleted":
            raise UserError(f"MLflow's experiment {name} was deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME.")
        return experiment.experiment_id
    try:
        return client.create_experiment(name, _artefact_location(tracking_uri(root)), FOR_TRAINING)
    except MlflowException:
        if experiment := client.get_experiment_by_name(name):  # another command has just made it
            return experiment.experiment_id
        raise


def _artefact_location(uri: str) -> str | None:
    """A server chooses its own. With a bare database, MLflow would put them under whichever folder is current."""
    if database := database_of(uri):
        return (database.parent / MLRUNS / ARTIFACTS).as_uri()
    return (
        str(shared / "mlflow") if (shared := shared_storage()) and not uri.startswith(("http", "databricks")) else None
    )
