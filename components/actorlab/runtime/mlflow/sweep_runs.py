"""A sweep in MLflow: one run, with a child run for each trial. Each result is also logged to the terminal."""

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
    """The callback of a sweep, which keeps each trial's run up to date."""

    def __init__(self, parent: TrackedRun, metric: str, params: Callable[[SearchPoint], Mapping[str, object]]) -> None:
        self._parent, self._metric, self._params = parent, metric, params
        self._logged: dict[str, RungResult] = {}
        # A break can leave a run with only some of its settings. That one has no status yet, and is started again.
        whole = [run for run in parent.children() if STATUS in run.data.tags]
        self._runs = {run.data.tags[MEMBER]: TrackedRun(parent.client, run.info.run_id) for run in whole}
        self._found = {run.data.tags[MEMBER]: (run.data.tags[STATUS], run.info.status) for run in whole}

    @contextmanager
    def following(self, store: TrialStore) -> Iterator[SweepRuns]:
        """Log the trials that MLflow lacks. When the block ends, mark those still running as killed."""
        for trial in store.trials.values():
            # The sweep may have begun with another MLflow store, or been stopped before MLflow was told.
            if self._found.get(trial.name) != (trial.status, STATUSES[trial.status]):
                self.on_trial_update(trial)
        try:
            yield self
        finally:
            for trial in store.trials.values():
                if trial.status == "running" and trial.name in self._runs:
                    self._runs[trial.name].set_status("KILLED")

    def on_trial_update(self, trial: Trial) -> None:
        """Log a trial's status and its latest score."""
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
        """Log one step of a trial's training curves."""
        self._runs[trial.name].report(step, metrics)

    def metrics(self, trial: Trial) -> dict[str, float]:
        """Return a trial's latest score, cost and step, by their names in MLflow."""
        return {self._metric: trial.latest.score, "cost/gflops": trial.latest.gflops, "steps": trial.latest.step}
