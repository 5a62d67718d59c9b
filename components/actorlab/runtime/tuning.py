"""Running a sweep on Ray Tune. The ledger, and not Tune's pickled state, is what an interrupted sweep goes on from."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol
from unittest.mock import patch

import torch
from ray import tune
from ray.tune.search import Searcher
from ray.util.queue import Queue

from actorlab.core.atomic import scratch_folder
from actorlab.core.places import Place, remove
from actorlab.runtime.capacity import needing, node_resources
from actorlab.runtime.cluster import on_node, ray_cluster
from actorlab.runtime.placement import share_out
from actorlab.runtime.trials import MISTAKE, Plan, Subject, TrialRunner, resources
from actorlab.runtime.workers import RESTARTS
from actorlab.training.settings import TrainSettings
from actorlab.tuning.halving import next_trial
from actorlab.tuning.ledger import Ledger, Reading, Trial
from actorlab.tuning.settings import WHOLE, SweepSettings

TUNE_OPTIONS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would let an interrupted sweep end as if it were complete
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a failed trial has no score
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",  # which prints whatever `verbose` says
}
CURVE_SECONDS = 2  # between looks at the trials' curves

log = logging.getLogger(__name__)


class Watcher(Protocol):
    def changed(self, trial: Trial) -> None:
        """A trial has started, been scored or ended."""

    def curve(self, trial: Trial, step: int, metrics: dict[str, float]) -> None: ...


def run_sweep(
    subject: Subject,
    settings: SweepSettings,
    training: TrainSettings,
    seed: int,
    ledger: Ledger,
    checkpoints: Place,
    watcher: Watcher,
) -> None:
    """Run the trials that the ledger lacks. `training` says how many workers each has."""
    unsettled = [trial for trial in ledger.trials.values() if not trial.is_settled]

    def upcoming() -> Trial | None:
        return unsettled.pop(0) if unsettled else next_trial(settings, ledger.trials.values(), seed)

    if not unsettled and upcoming() is None:
        return
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # the watcher tells of a failed trial
    with (
        patch.dict(os.environ, TUNE_OPTIONS),
        ray_cluster(gpus=torch.cuda.is_available()) as private,
        scratch_folder() as tune_files,
    ):
        at_once, (share, *_) = share_out(node_resources(), [training] * settings.most_trials)
        log.info("Running %d trials at a time, each on %s.", at_once, share)
        curves = Queue(actor_options=on_node())
        plan = Plan(subject, settings.looks, share, private, ledger.folder, checkpoints, curves)
        clerk = _Clerk(ledger, plan, watcher)
        tuner = tune.Tuner(
            tune.with_resources(tune.with_parameters(TrialRunner, plan=plan), resources(share)),
            tune_config=tune.TuneConfig(
                search_alg=_Search(upcoming, clerk),
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=str(tune_files),
                verbose=0,
                callbacks=[clerk],
                failure_config=tune.FailureConfig(max_failures=RESTARTS),  # for a trial whose node is lost
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        with needing(share):
            tuner.fit()


class _Clerk(tune.Callback):
    """Keeps the ledger, and passes on what happens."""

    def __init__(self, ledger: Ledger, plan: Plan, watcher: Watcher) -> None:
        self._ledger, self._plan, self._watcher = ledger, plan, watcher
        self._looked = time.monotonic()

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its callbacks, for a resumption that we never ask of it

    @property
    def is_waiting(self) -> bool:
        return any(trial.status == "running" for trial in self._ledger.trials.values())

    def note(self, trial: Trial, **changes: object) -> None:
        self._pass_on_curves()
        self._watcher.changed(self._ledger.record(trial, **changes))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if time.monotonic() > self._looked + CURVE_SECONDS:
            self._pass_on_curves()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        ours, result = self._ours(trial), trial.last_result
        if MISTAKE in result:
            self.note(ours, status="failed", error=result[MISTAKE])
            return
        reading = Reading(**{name: result[name] for name in Reading.model_fields})
        finished = reading.progress == WHOLE
        self.note(ours, readings=(*ours.readings, reading), status="finished" if finished else "stopped")
        remove((self._plan.checkpoints if finished else self._plan.models) / ours.name)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.note(self._ours(trial), status="failed", error=Path(trial.error_file).read_text().strip())

    def _pass_on_curves(self) -> None:
        self._looked, curves = time.monotonic(), self._plan.curves
        for number, step, metrics in curves.get_nowait_batch(curves.size()):
            self._watcher.curve(self._ledger.trials[number], step, metrics)

    def _ours(self, trial: Any) -> Trial:
        return self._ledger.trials[trial.config["number"]]


class _Search(Searcher):
    def __init__(self, upcoming: Callable[[], Trial | None], clerk: _Clerk) -> None:
        super().__init__("score", "max")
        self._upcoming, self._clerk = upcoming, clerk

    def __reduce__(self) -> tuple[Any, ...]:
        return Searcher, ()

    def suggest(self, trial_id: str) -> Any:
        if (trial := self._upcoming()) is None:
            return None if self._clerk.is_waiting else Searcher.FINISHED
        self._clerk.note(trial, status="running", error=None)
        return {"number": trial.number, "trial": trial.model_dump_json()}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """The ledger has it."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()
