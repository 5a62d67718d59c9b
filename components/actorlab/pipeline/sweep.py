"""Sweeps of the action model or of one detector. A trial is trained and scored as the stages would do it."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from actorlab.config.settings import Settings
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.core.paths import RemotePath, remove_tree
from actorlab.core.section import fingerprint
from actorlab.evaluation.detections import DetectionMatches
from actorlab.models.action.card import ModelCard
from actorlab.models.action.model import ActionModel
from actorlab.models.detection.detector import CrowdDetector, detect_on_keyframes
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.pipeline import version1
from actorlab.pipeline.action_training import action_training, assemble_model, find_bank, training_proposals
from actorlab.pipeline.checkpoints import claim_checkpoints
from actorlab.pipeline.datasets import extra_dataset
from actorlab.pipeline.scoring import make_evaluator, make_rescorer
from actorlab.pipeline.session import Session
from actorlab.pipeline.stages.train_detector import Member, detector_tasks
from actorlab.reports.sweep import write_sweep_report
from actorlab.runtime.mlflow.sweep_runs import SweepRuns
from actorlab.runtime.mlflow.tracking import tracked
from actorlab.runtime.ray.sweep import run_sweep
from actorlab.training.settings import TrainSettings
from actorlab.training.task import TrainTask
from actorlab.tuning.cost import count_gflops
from actorlab.tuning.learning_curve import sweep_winner
from actorlab.tuning.settings import CLIPS_KEY, DRAW_KEYS, SearchPoint, SearchRange, as_arguments, format_point
from actorlab.tuning.trial_store import TrialStore
from actorlab.video.store import open_stored

# These decide what a score means, so trials that differ in one could not be ranked.
FIXED_KEYS = ("data", "evaluate", "split", "model", "propose.every", "propose.boxes", "train.final")
# These decide the bank and the other inputs that trials share, which are made before the first trial starts.
BANK_KEYS = ("store", "propose", "action.bank")
SHARED_KEYS = (*BANK_KEYS, "train.extra_data", "train.detected", "train.every")


@dataclass(frozen=True)
class Sweep:
    """Turns the points of a search space into settings."""

    session: Session

    def changes(self, point: SearchPoint) -> SearchPoint:
        """Return the settings that a point changes. `clip.test_size` keeps its proportion to a swept `clip.size`."""
        clip, (size, test_size) = self.session.settings.clip, ("clip.size", "clip.test_size")
        if size not in point or test_size in point or not clip.test_size:
            return point
        scale = max(self.session.changed(*as_arguments(point)).settings.clip.size) / max(clip.size)
        scaled: list[Any] = [2 * round(side * scale / 2) for side in clip.test_size]
        return point | {test_size: scaled if len(scaled) > 1 else scaled[0]}

    def session_at(self, point: SearchPoint) -> Session:
        """Return the session of a trial."""
        return self.session.changed(*as_arguments(self.changes(point)))

    def params(self, point: SearchPoint) -> dict[str, Any]:
        """Return every setting of a trial, or just the swept ones if they are not valid."""
        with suppress(UserError):
            return self.session_at(point).settings.flat() | point
        return point

    def shared_points(self) -> list[SearchPoint]:
        """Return each combination of the swept settings that decide what trials share."""
        sweep = self.session.settings.sweep
        shared = (*SHARED_KEYS, *DRAW_KEYS) if _draws_clips(self.session.settings) else SHARED_KEYS
        keys = [key for key, axis in sweep.space.items() if _within(key, shared) and not isinstance(axis, SearchRange)]
        return [dict(zip(keys, row, strict=True)) for row in product(*map(sweep.values_of, keys))]


class ActionSweep(Sweep):
    """A sweep of the action model, which is scored by frame-mAP."""

    metric: ClassVar = "val/map"
    score_name: ClassVar = "Frame-mAP"
    cost_unit: ClassVar = "one person"
    description: ClassVar = "the action model"

    @property
    def training(self) -> TrainSettings:
        """The training settings before any is swept."""
        return self.session.settings.train

    def trial_key(self, point: SearchPoint) -> str:
        """Hash everything that decides a trial's score."""
        return self.session_at(point).key("evaluate")

    def version1_trial_key(self, point: SearchPoint) -> str:
        """Return the key that release 0.1.0 gave a trial."""
        return version1.action_trial_key(self.session_at(point))

    def prepare(self, point: SearchPoint) -> None:
        """Make the inputs that the trials with these settings share."""
        trial = self.session_at(point)
        trial.prepared()
        trial.proposals()
        training_proposals(trial)
        self._bank(point)
        for name in trial.settings.train.extra_data:
            extra_dataset(trial, name)

    def task(self, point: SearchPoint) -> tuple[TrainTask[Any], TrainSettings, int]:
        """Return a trial's task, its training settings and its seed."""
        trial = self.session_at(point)
        return *action_training(trial, self._bank(point), map), trial.settings.seed

    def evaluate_trial(self, point: SearchPoint, weights: Path, model: Path) -> tuple[float, float]:
        """Make the folder `model` from a trial's weights, and return its score and its cost in GFLOPs."""
        trial = self.session_at(point)
        assemble_model(weights, self._bank(point), model)
        evaluator, loaded = make_evaluator(trial, ModelCard.load(model)), ActionModel.load(model)
        probabilities = evaluator.probabilities(loaded, trial.features)
        predictions, _ = evaluator.predictions(probabilities, make_rescorer(trial, model))
        one_person = ground_truth_boxes(evaluator.truth)[:1]
        return predictions.metrics.map, count_gflops(lambda: loaded.probabilities(one_person, evaluator.entries))

    def _bank(self, point: SearchPoint) -> Path | None:
        """Trials share the first stage that params.yaml describes, as one for each would cost a whole training.

        Each draw of clips has its own, because a shared one would have learnt from labels that the trial must not see.
        """
        is_draw = self.session_at(point).settings.train.clips_per_class is not None
        keys = (*BANK_KEYS, *DRAW_KEYS) if is_draw else (*BANK_KEYS, CLIPS_KEY)
        return find_bank(self.session_at({key: value for key, value in point.items() if _within(key, keys)}))


@dataclass(frozen=True)
class DetectorSweep(Sweep):
    """A sweep of one member of the ensemble, which is scored by AP. Its methods are those of `ActionSweep`."""

    member: str
    metric: ClassVar = "val/detector/ap"
    score_name: ClassVar = "AP"
    cost_unit: ClassVar = "one picture"

    @property
    def description(self) -> str:
        return f"the detector {self.member}"

    @property
    def training(self) -> TrainSettings:
        return self.session.settings.detector.members[self.member].train

    def trial_key(self, point: SearchPoint) -> str:
        trial = self.session_at(point)
        return fingerprint(Member.named(trial, self.member).key, trial.settings.propose.every)

    def version1_trial_key(self, point: SearchPoint) -> str:
        trial = self.session_at(point)
        key = version1.member_key(trial, self.member, Member.named(trial, self.member).start)
        return fingerprint(key, trial.settings.propose.every)

    def prepare(self, point: SearchPoint) -> None:
        self.task(point)

    def task(self, point: SearchPoint) -> tuple[TrainTask[Any], TrainSettings, int]:
        member = Member.named(trial := self.session_at(point), self.member)
        (task,) = detector_tasks(trial, [member])
        return task, member.settings.train, member.seed

    def evaluate_trial(self, point: SearchPoint, weights: Path, model: Path) -> tuple[float, float]:
        shutil.copytree(weights, model)
        trial = self.session_at(point)
        detector, prepared = CrowdDetector.load(model), trial.prepared()
        truth = prepared.dataset.of_split("val").subsample(trial.settings.propose.every)
        detections = pd.concat(detect_on_keyframes(detector, truth.keyframes, prepared.entries))
        video, seconds = open_stored(prepared.entries[truth.keyframes.video[0]]), truth.keyframes.seconds.to_numpy()
        return DetectionMatches.of(truth, detections).ap, count_gflops(lambda: detector.detect(video, seconds[:1]))


def make_sweep(session: Session) -> ActionSweep | DetectorSweep:
    """Return the sweep that the settings describe. A mistake in its space is refused before anything is trained."""
    settings, space = session.settings, session.settings.sweep.space
    if settings.sweep.is_learning_curve and settings.sweep.search != "grid":
        raise UserError(f"A learning curve over {CLIPS_KEY} needs every combination, so sweep.search must be grid.")
    data_keys = (*BANK_KEYS, *DRAW_KEYS) if _draws_clips(settings) else BANK_KEYS
    for key, axis in space.items():
        if _within(key, FIXED_KEYS) or any(_within(fixed, [key]) for fixed in FIXED_KEYS):
            raise UserError(f"A sweep cannot vary {key}: its trials' scores would not measure the same thing.")
        if _within(key, data_keys) and isinstance(axis, SearchRange):
            raise UserError(f"Each value of {key} needs its own data, so give a list of values and not a range.")
    members = settings.detector.members
    if any(_within(key, ["detector"]) for key in space):
        named = [key.split(".")[2] for key in space if key.startswith("detector.members.")]
        member = settings.sweep.member or next(iter([*named, *members]), None)
        if member not in members:
            raise UserError(f"sweep.member must be one of detector.members, which has {list(members)}.")
        return DetectorSweep(session, member)
    if settings.sweep.member:
        raise UserError("sweep.member names a detector, but the space has no setting under `detector`.")
    if any(_within(key, ["store"]) for key in space) and settings.propose.boxes == "detector" and members:
        raise UserError("Each value of a store setting would need detectors of its own. Add propose.boxes=truth.")
    if settings.train.final:
        raise UserError("A sweep scores its trials on the validation videos, so train.final must be false.")
    return ActionSweep(session)


def run_trials(sweep: ActionSweep | DetectorSweep) -> tuple[TrialStore, Path]:
    """Run a sweep, or resume it. Return its trials, and the folder that has its report and its best model."""
    session, settings = sweep.session, sweep.session.settings.sweep
    search = settings.model_dump(exclude={"trials"})  # so that raising the number of trials adds to the same sweep
    key = fingerprint(_space_key(sweep, sweep.trial_key), search)
    with suppress(UserError):
        old_key = fingerprint(_space_key(sweep, sweep.version1_trial_key), search, version1.CODE_VERSION)
        if _trial_store(session, old_key).trials:
            key = old_key
    folder = session.root / "runs" / f"sweep-{key[:10]}"
    for point in sweep.shared_points():
        sweep.prepare(point)

    with claim_checkpoints(session, key, key) as checkpoints, tracked(session, "sweep", resuming=key) as run:
        store = _trial_store(session, key)
        if not store.trials:  # its folder may have been deleted, to start afresh
            remove_tree(checkpoints / "trials")
        session.pack_for_nodes(checkpoints)
        with SweepRuns(run, sweep.metric, sweep.params).following(store) as runs:
            run_sweep(sweep, settings, sweep.training, session.settings.seed, store, checkpoints / "trials", runs)
        if (winner := sweep_winner(settings, store)) is None:
            errors = dict.fromkeys(trial.error for trial in store.trials.values() if trial.error)
            raise UserError("\n".join(["No trial was trained to its end.", *errors]))
        if isinstance(model := store.folder / winner.name, RemotePath):
            with atomic_write(folder / winner.name) as draft:
                model.download(draft)
        with atomic_write(folder / "report") as draft:
            write_sweep_report(draft, settings, store, sweep.score_name, sweep.cost_unit)
        run.attach(folder / "report", "report")
        run.report(0, runs.metrics(winner))
        run.tag("mlflow.note.content", f"The best is {winner.name}: {format_point(winner.point)}")
    return store, folder


def _trial_store(session: Session, key: str) -> TrialStore:
    return TrialStore((session.storage / "sweeps" if session.storage else session.root / "runs") / f"sweep-{key[:10]}")


def _space_key(sweep: ActionSweep | DetectorSweep, trial_key: Callable[[SearchPoint], str]) -> str:
    """Hash the trials, whatever params.yaml has for the swept settings. Each of those must make a difference."""
    settings, all_keys = sweep.session.settings.sweep, []
    for name in settings.space:
        keys, errors = [], []
        for value in settings.values_of(name):
            try:
                keys.append(trial_key(settings.first_point | {name: value}))
            except UserError as error:  # it may be valid beside other values; if not, only its trials fail
                errors.append(error)
        if len(keys) > 1 and len(set(keys)) == 1:
            raise UserError(
                f"This sweep trains {sweep.description}, and the values of {name} make no difference to it."
            )
        all_keys += keys
    if not all_keys:
        raise errors[0]
    return fingerprint(all_keys)


def _draws_clips(settings: Settings) -> bool:
    return settings.sweep.is_learning_curve or settings.train.clips_per_class is not None


def _within(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
