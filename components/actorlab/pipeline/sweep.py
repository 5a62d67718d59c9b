"""What a sweep can train: the action model, or one detector. Each is scored as its own flow would score it."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from actorlab.core.errors import UserError
from actorlab.core.section import fingerprint
from actorlab.evaluation.detections import DetectionMatches
from actorlab.models.action.card import ModelCard
from actorlab.models.action.model import ActionModel
from actorlab.models.detection.detector import CrowdDetector, detect_on_keyframes
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.pipeline.stages import bank, evaluate, train_action, train_detector
from actorlab.pipeline.stages.prepare import extra_data, prepared_data
from actorlab.pipeline.stages.propose import proposals_for
from actorlab.runtime.stages import BANK, EVALUATE
from actorlab.runtime.workspace import Workspace
from actorlab.training.settings import TrainSettings
from actorlab.training.task import TrainTask
from actorlab.tuning.cost import count_gflops
from actorlab.tuning.settings import SearchPoint, SearchRange, as_arguments
from actorlab.video.store import open_stored

# These decide what a score means, so trials that differ in one could not be ranked.
YARDSTICK = ("data", "evaluate", "split", "model", "propose.every", "propose.boxes", "train.final")
# These decide what trials share, which is made before the first one starts.
BANKED = ("store", "propose", "action.bank")
SHARED = (*BANKED, "train.extra_data", "train.detected", "train.every")


@dataclass(frozen=True)
class Swept:
    workspace: Workspace

    def changes(self, point: SearchPoint) -> SearchPoint:
        """A test size that is set apart keeps its proportion to a swept size, or every trial would be tested alike."""
        clip, (size, test_size) = self.workspace.settings.clip, ("clip.size", "clip.test_size")
        if size not in point or test_size in point or not clip.test_size:
            return point
        scale = max(self.workspace.changed(*as_arguments(point)).settings.clip.size) / max(clip.size)
        scaled: list[Any] = [2 * round(side * scale / 2) for side in clip.test_size]
        return point | {test_size: scaled if len(scaled) > 1 else scaled[0]}

    def at(self, point: SearchPoint) -> Workspace:
        return self.workspace.changed(*as_arguments(self.changes(point)))

    def params(self, point: SearchPoint) -> dict[str, Any]:
        """Every setting of a trial, or its own alone if they are not valid."""
        with suppress(UserError):
            return self.at(point).settings.flat() | point
        return point

    def shared_points(self) -> list[SearchPoint]:
        sweep = self.workspace.settings.sweep
        keys = [key for key in sweep.space if within(key, SHARED) and not isinstance(sweep.space[key], SearchRange)]
        return [dict(zip(keys, row, strict=True)) for row in product(*map(sweep.samples, keys))]


class SweptAction(Swept):
    metric: ClassVar = "val/map"
    score_name: ClassVar = "Frame-mAP"
    cost_unit: ClassVar = "one person"

    @property
    def training(self) -> TrainSettings:
        return self.workspace.settings.train

    def identity(self, point: SearchPoint) -> str:
        """Of all that decides a trial's score."""
        trial = self.at(point)
        for_fingerprint = trial.settings.for_fingerprint()
        return fingerprint(
            train_action.training_key(trial), trial.key(EVALUATE, for_fingerprint), trial.lineup.identity
        )

    def prepare(self, point: SearchPoint) -> None:
        trial = self.at(point)
        for make in (prepared_data, proposals_for, train_action.training_proposals):
            make(trial)
        self._bank(point)
        for name in trial.settings.train.extra_data:
            extra_data(trial, name)

    def task(self, point: SearchPoint) -> tuple[TrainTask[Any], TrainSettings, int]:
        trial = self.at(point)
        return train_action.action_task(trial, self._bank(point), map), trial.settings.train, trial.settings.seed

    def evaluate_trial(self, point: SearchPoint, weights: Path, model: Path) -> tuple[float, float]:
        trial = self.at(point)
        train_action.assemble(weights, self._bank(point), model)
        exam, loaded = evaluate.exam_for(trial, ModelCard.load(model)), ActionModel.load(model)
        answers, _ = exam.predictions(
            exam.probabilities(loaded, trial.features), evaluate.unfitted_rescorer(trial, model)
        )
        return answers.metrics.map, count_gflops(
            lambda: loaded.probabilities(ground_truth_boxes(exam.truth)[:1], exam.entries)
        )

    def _bank(self, point: SearchPoint) -> Path | None:
        """Trials share the first stage that params.yaml describes: one each would cost a whole training."""
        shared = self.at({key: value for key, value in point.items() if within(key, BANKED)})
        if not shared.settings.action.has_bank:
            return None
        found = shared.find(BANK)
        return found if found and train_action.bank_fits(shared, found) else bank.write_bank(shared)


@dataclass(frozen=True)
class SweptDetector(Swept):
    member: str
    metric: ClassVar = "val/detector/ap"
    score_name: ClassVar = "AP"
    cost_unit: ClassVar = "one picture"

    @property
    def training(self) -> TrainSettings:
        return self.workspace.settings.detector.members[self.member].train

    def identity(self, point: SearchPoint) -> str:
        trial = self.at(point)
        return fingerprint(train_detector.member_of(trial, self.member).key, trial.settings.propose.every)

    def prepare(self, point: SearchPoint) -> None:
        self.task(point)

    def task(self, point: SearchPoint) -> tuple[TrainTask[Any], TrainSettings, int]:
        member = train_detector.member_of(trial := self.at(point), self.member)
        (task,) = train_detector.detector_tasks(trial, [member])
        return task, member.settings.train, member.seed

    def evaluate_trial(self, point: SearchPoint, weights: Path, model: Path) -> tuple[float, float]:
        shutil.copytree(weights, model)
        detector, prepared = CrowdDetector.load(model), prepared_data(trial := self.at(point))
        truth = prepared.dataset.of_split("val").subsample(trial.settings.propose.every)
        video, seconds = open_stored(prepared.entries[truth.keyframes.video[0]]), truth.keyframes.seconds.to_numpy()
        score = DetectionMatches.of(
            truth, pd.concat(detect_on_keyframes(detector, truth.keyframes, prepared.entries))
        ).ap
        return score, count_gflops(lambda: detector.detect(video, seconds[:1]))


def subject_of(workspace: Workspace) -> SweptAction | SweptDetector:
    """Refuses a space that has a mistake, before anything is trained."""
    settings, sweep = workspace.settings, workspace.settings.sweep
    for key, axis in sweep.space.items():
        if within(key, YARDSTICK) or any(within(fixed, [key]) for fixed in YARDSTICK):
            raise UserError(f"A sweep cannot vary {key}: its trials' scores would not measure the same thing.")
        if within(key, BANKED) and isinstance(axis, SearchRange):
            raise UserError(f"Each value of {key} needs data of its own, made before the trials. List them.")
    subject: SweptAction | SweptDetector = SweptAction(workspace)
    if any(within(key, ["detector"]) for key in sweep.space):
        named = [key.split(".")[2] for key in sweep.space if key.startswith("detector.members.")]
        member = sweep.member or next(iter([*named, *settings.detector.members]), None)
        if member not in settings.detector.members:
            raise UserError(
                f"sweep.member must be one of detector.members, which has {list(settings.detector.members)}."
            )
        subject = SweptDetector(workspace, member)
    elif sweep.member:
        raise UserError("sweep.member names a detector, but the space has no setting under `detector`.")
    elif (
        any(within(key, ["store"]) for key in sweep.space)
        and settings.propose.boxes == "detector"
        and settings.detector.members
    ):
        raise UserError("Each value of a store setting would need detectors of its own. Add propose.boxes=truth.")
    elif settings.train.final:
        raise UserError("A sweep scores its trials on the validation videos, so train.final must be false.")
    return subject


def fingerprint_space(subject: SweptAction | SweptDetector) -> str:
    """Names the trials, whatever params.yaml has for the swept settings. Each of those must make a difference."""
    sweep, everything = subject.workspace.settings.sweep, []
    for key in sweep.space:
        identities, faults = [], []
        for value in sweep.values_of(key):
            try:
                identities.append(subject.identity(sweep.first_point | {key: value}))
            except UserError as fault:  # it may be valid beside other values; if not, only its trials fail
                faults.append(fault)
        if len(identities) > 1 and len(set(identities)) == 1:
            trained = f"the detector {subject.member}" if isinstance(subject, SweptDetector) else "the action model"
            raise UserError(f"This sweep trains {trained}, and the values of {key} make no difference to it.")
        everything += identities
    if not everything:
        raise faults[0]
    return fingerprint(everything)


def within(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
