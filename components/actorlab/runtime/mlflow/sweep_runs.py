"""A sweep in MLflow: one run, with a child for each trial. It is also told on the terminal."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from actorlab.runtime.mlflow.tracking import MEMBER, TrackedRun
from actorlab.tuning.settings import SearchPoint, format_point
from actorlab.tuning.trial_store import RungResult, Trial, TrialStore

STATUS = "actorlab.trial"
STATUSES = {"running": "RUNNING", "stopped": "FINISHED", "finished": "FINISHED", "failed": "FAILED"}
NOTE_LENGTH = 5000  # MLflow refuses a longer tag on some stores

log = logging.getLogger(__name__)


class SweepRuns:
    def __init__(self, parent: TrackedRun, metric: str, params: Callable[[SearchPoint], Mapping[str, object]]) -> None:
        self._parent, self._metric, self._params = parent, metric, params
        self._logged: dict[str, RungResult] = {}
        # A break can leave a run with only some of its settings. That one has no status yet, and is started again.
        whole = [run for run in parent.children() if STATUS in run.data.tags]
        self._runs = {run.data.tags[MEMBER]: TrackedRun(parent.client, run.info.run_id) for run in whole}
        self._found = {run.data.tags[MEMBER]: (run.data.tags[STATUS], run.info.status) for run in whole}

    @contextmanager
    def following(self, ledger: TrialStore) -> Iterator[SweepRuns]:
        for trial in ledger.trials.values():
            # The sweep may have begun in another store, or been stopped between the ledger and MLflow.
            if self._found.get(trial.name) != (trial.status, STATUSES[trial.status]):
                self.on_trial_update(trial)
        try:
            yield self
        finally:
            for trial in ledger.trials.values():
                if trial.status == "running" and trial.name in self._runs:
                    self._runs[trial.name].set_status("KILLED")

    def on_trial_update(self, trial: Trial) -> None:
        if trial.name not in self._runs:
            self._runs[trial.name] = self._parent.start_child(trial.name, self._params(trial.point))
            self._runs[trial.name].tag("mlflow.runName", f"{trial.name} {format_point(trial.point)}"[:200])
        run = self._runs[trial.name]
        if trial.readings and self._logged.get(trial.name) != trial.latest:
            self._logged[trial.name] = trial.latest
            run.report(trial.latest.step, self.metrics(trial))
        run.tag(STATUS, trial.status)
        run.tag("mlflow.note.content", (trial.error or format_point(trial.point))[-NOTE_LENGTH:])
        run.set_status(STATUSES[trial.status])
        if trial.status != "running":
            outcome = (
                f"failed. {trial.error}"
                if trial.error
                else f"{trial.latest.score:.4f} after {trial.latest.step:,} steps"
            )
            log.info("%s (%s): %s", trial.name, format_point(trial.point), outcome)

    def on_trial_metrics(self, trial: Trial, step: int, metrics: dict[str, float]) -> None:
        self._runs[trial.name].report(step, metrics)

    def metrics(self, trial: Trial) -> dict[str, float]:
        return {self._metric: trial.latest.score, "cost/gflops": trial.latest.gflops, "steps": trial.latest.step}
