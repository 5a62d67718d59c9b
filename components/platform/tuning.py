"""Running a sweep on Ray Tune. The ledger, and not Tune's pickled state, is what an interrupted sweep goes on from."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol
from unittest.mock import patch

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher
from ray.util.queue import Queue

from actorlab.components.platform.cluster import node_resources, ray_cluster
from actorlab.components.platform.placement import share_out
from actorlab.components.platform.trials import MISTAKE, Plan, Subject, TrialRunner, resources
from actorlab.components.sweeps.ledger import Ledger, Reading, Trial
from actorlab.components.sweeps.search import next_point
from actorlab.components.sweeps.settings import WHOLE, SweepSettings
from actorlab.components.training.settings import TrainSettings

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
    checkpoints: Path,
    watcher: Watcher,
) -> None:
    """Run the trials that the ledger lacks. `training` says how many workers each has."""
    unsettled = [trial for trial in ledger.trials.values() if not trial.is_settled]

    def next_trial() -> Trial | None:
        if unsettled:
            return unsettled.pop(0)
        point = next_point(settings, ledger.trials.values(), seed)
        return None if point is None else Trial(number=len(ledger.trials), point=point)

    if not unsettled and next_point(settings, ledger.trials.values(), seed) is None:
        return
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # the watcher tells of a failed trial
    with (
        patch.dict(os.environ, TUNE_OPTIONS),
        ray_cluster(gpus=torch.cuda.is_available()) as private,
        tempfile.TemporaryDirectory() as tune_files,
    ):
        at_once, (share, *_) = share_out(node_resources(), [training] * settings.most_trials)
        log.info("Running %d trials at a time, each on %s.", at_once, share)
        curves = Queue(actor_options={"num_cpus": 0})
        plan = Plan(subject, settings.looks, share, private, ledger.folder, checkpoints, curves)
        clerk = _Clerk(ledger, plan, watcher)
        tune.Tuner(
            tune.with_resources(tune.with_parameters(TrialRunner, plan=plan), resources(share)),
            tune_config=tune.TuneConfig(
                search_alg=_Search(next_trial, clerk),
                scheduler=_scheduler(settings, ledger),
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=tune_files,
                verbose=0,
                callbacks=[clerk],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


def _scheduler(settings: SweepSettings, ledger: Ledger) -> ASHAScheduler:
    """ASHA, told of the readings so far."""
    scheduler = ASHAScheduler("progress", "score", "max", WHOLE, settings.looks[0], settings.reduction)
    for trial in ledger.trials.values():
        earlier: Any = SimpleNamespace(trial_id=trial.name)
        scheduler.on_trial_add(earlier, earlier)
        for reading in trial.readings:
            scheduler.on_trial_result(earlier, earlier, reading.model_dump())
    return scheduler


class _Clerk(tune.Callback):
    """Keeps the ledger, and passes on what happens."""

    def __init__(self, ledger: Ledger, plan: Plan, watcher: Watcher) -> None:
        self._ledger, self._plan, self._watcher = ledger, plan, watcher
        self._looked = time.monotonic()

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its callbacks, for a resumption that we never ask of it

    def note(self, trial: Trial, **changes: object) -> None:
        self._pass_on_curves()
        self._watcher.changed(self._ledger.record(trial, **changes))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if time.monotonic() > self._looked + CURVE_SECONDS:
            self._pass_on_curves()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
        ours = self._ours(trial)
        if MISTAKE in result:
            self.note(ours, status="failed", error=result[MISTAKE])
        else:
            reading = Reading(**{name: result[name] for name in Reading.model_fields})
            self.note(
                ours, readings=(*ours.readings, reading), status="finished" if reading.progress == WHOLE else "running"
            )

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        if (ours := self._ours(trial)).status == "running":
            self.note(ours, status="stopped")
            shutil.rmtree(self._plan.models / ours.name)
        if ours.status != "failed":
            shutil.rmtree(self._plan.checkpoints / ours.name)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.note(self._ours(trial), status="failed", error=Path(trial.error_file).read_text().strip())

    def _pass_on_curves(self) -> None:
        self._looked, curves = time.monotonic(), self._plan.curves
        for number, step, metrics in curves.get_nowait_batch(curves.size()):
            self._watcher.curve(self._ledger.trials[number], step, metrics)

    def _ours(self, trial: Any) -> Trial:
        return self._ledger.trials[trial.config["number"]]


class _Search(Searcher):
    def __init__(self, next_trial: Callable[[], Trial | None], clerk: _Clerk) -> None:
        super().__init__("score", "max")
        self._next_trial, self._clerk = next_trial, clerk

    def __reduce__(self) -> tuple[Any, ...]:
        return Searcher, ()

    def suggest(self, trial_id: str) -> Any:
        if (trial := self._next_trial()) is None:
            return Searcher.FINISHED
        self._clerk.note(trial, status="running", error=None)
        return {"number": trial.number, "trial": trial.model_dump_json()}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """The ledger has it."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()
