"""A flow's run in MLflow."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run
from mlflow.utils.time import get_current_time_millis

from actorlab.components.errors import UserError
from actorlab.components.platform.mlflow_store import connected, tracking_uri
from actorlab.components.platform.versioning import code_version, git_state
from actorlab.components.platform.workspace import Workspace

MODEL_HASH = "actorlab.model_hash"
FLOW = "actorlab.flow"
MEMBER = "actorlab.member"
RESUMES = "actorlab.key"


@dataclass(frozen=True)
class TrackedRun:
    client: MlflowClient
    id: str

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        now = get_current_time_millis()
        self.client.log_batch(self.id, [Metric(key, value, now, step) for key, value in metrics.items()])

    def tag(self, key: str, value: str) -> None:
        self.client.set_tag(self.id, key, value)

    def attach(self, folder: Path, name: str) -> None:
        self.client.log_artifacts(self.id, str(folder), name)

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self.client.update_run(self.id, status)
        else:
            self.client.set_terminated(self.id, status)

    def start_child(self, name: str, params: Mapping[str, object]) -> "TrackedRun":
        """A run under this one, with its tags. Unlike MLflow's nested runs, several can be open at once."""
        parent = self.client.get_run(self.id)
        run_name = f"{parent.info.run_name}-{name}"
        tags = parent.data.tags | {"mlflow.parentRunId": self.id, "mlflow.runName": run_name, MEMBER: name}
        tags.pop(RESUMES, None)
        run_id = self.client.create_run(parent.info.experiment_id, tags=tags).info.run_id
        self.client.log_batch(run_id, params=[Param(key, str(value)) for key, value in params.items()])
        return TrackedRun(self.client, run_id)

    @contextmanager
    def child(self, name: str, params: Mapping[str, object]) -> Iterator["TrackedRun"]:
        run, status = self.start_child(name, params), "FAILED"
        try:
            yield run
            status = "FINISHED"
        finally:
            run.set_status(status)

    def children(self) -> list[Run]:
        experiment = self.client.get_run(self.id).info.experiment_id
        return mlflow.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{self.id}'", output_format="list")


@contextmanager
def tracked(workspace: Workspace, flow: str, resuming: str | None = None) -> Iterator[TrackedRun]:
    """A run with the settings, the commit and the data's hash. Under `mlflow run`, it is that command's run.

    Otherwise, if an earlier run was given the same `resuming`, that one goes on.
    """
    git = git_state(workspace.root)
    tags = {
        FLOW: flow,
        "mlflow.source.git.commit": git["commit"],
        "git.dirty": git["dirty"],
        "dvc.data_hash": workspace.data_version.hash,
        "actorlab.version": code_version(),
        **({RESUMES: resuming} if resuming else {}),
    }
    with connected(workspace.root) as client:
        experiment = None if "MLFLOW_RUN_ID" in os.environ else _experiment_id(client, workspace.root)
        earlier = (
            client.search_runs([experiment], f"tags.`{RESUMES}` = '{resuming}'") if resuming and experiment else []
        )
        run_id = next((run.info.run_id for run in earlier), None)
        with mlflow.start_run(run_id, experiment, run_name=f"{flow}-{workspace.settings.name}") as run:
            mlflow.set_tags(tags)
            given = run.data.params  # `mlflow run -P` has logged these, and MLflow refuses another spelling
            mlflow.log_params({key: value for key, value in workspace.settings.flat().items() if key not in given})
            yield TrackedRun(client, run.info.run_id)


def training_run(client: MlflowClient, model_hash: str) -> Run | None:
    """The latest run that made this model. DVC's outputs hold no run id, so the weights are the link."""
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    query = f"tags.`{MODEL_HASH}` = '{model_hash}' and tags.`{FLOW}` like 'train-%'"
    return next(iter(client.search_runs(experiments, query, max_results=1)), None)


def metric_name(text: str) -> str:
    """MLflow refuses commas, brackets and `@`, and reads slashes and dots as a path."""
    return "".join(letter if letter.isalnum() or letter in " -" else "_" for letter in text)[:200]


def _experiment_id(client: MlflowClient, root: Path) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "actorlab")
    if experiment := client.get_experiment_by_name(name):
        if experiment.lifecycle_stage == "deleted":
            raise UserError(f"MLflow's experiment {name} was deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME.")
        return experiment.experiment_id
    # With SQLite, MLflow would put artefacts under whichever folder is current. They belong beside the database.
    _, on_disk, database = tracking_uri(root).partition("sqlite:///")
    beside = Path(database).resolve().parent / "mlruns" / "artifacts"
    return client.create_experiment(name, beside.as_uri() if on_disk else None)
