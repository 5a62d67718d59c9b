#!/usr/bin/env python3
"""Prepared keyframes in, the members of a detector ensemble out."""

import logging
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from actorlab.cli.launch import Overrides, launch
from actorlab.config.settings import flatten
from actorlab.core.artifacts import content_hash
from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath, fresh_copy, staged_write
from actorlab.core.section import fingerprint
from actorlab.inference.bundle import make_bundle
from actorlab.models.detection.ensemble import Ensemble
from actorlab.models.detection.rcnn.converters import COCO_WEIGHTS_URL
from actorlab.models.detection.settings import MemberSettings
from actorlab.models.detection.task import DetectorTask
from actorlab.models.weights import fetch_weights
from actorlab.pipeline.resuming import attempt, checkpoints_of
from actorlab.pipeline.stages.prepare import extra_data, prepared_data
from actorlab.runtime.layout import code_version
from actorlab.runtime.mlflow.registry import register_once
from actorlab.runtime.mlflow.tracking import MODEL_HASH, TrackedRun, tracked
from actorlab.runtime.ray.training import TrainingSpec, train_on_cluster
from actorlab.runtime.results import is_made_from, mark
from actorlab.runtime.stages import TRAIN_DETECTOR
from actorlab.runtime.workspace import Workspace

log = logging.getLogger("actorlab")


@dataclass(frozen=True)
class Member:
    name: str
    settings: MemberSettings
    start: Path | None
    key: str  # of everything that decides its weights

    @property
    def seed(self) -> int:
        return self.settings.member_seed(self.name)


def train_detector(overrides: Overrides = None) -> Path:
    """Train the members that have changed, side by side, and register every member."""
    workspace = Workspace(overrides)
    members = [member_of(workspace, name) for name in workspace.settings.detector.members]
    destination = workspace.destination(TRAIN_DETECTOR)
    if untrained := [member for member in members if not _trained(workspace, member)]:
        _train(workspace, untrained)
    with workspace.writing(TRAIN_DETECTOR, destination) as draft:
        draft.mkdir()
        for member in members:
            with fresh_copy(_trained(workspace, member) or _cached(workspace, member)) as trained:
                shutil.copytree(trained, draft / member.name)
    for member in members:
        uri = _register(workspace, member.name, destination / member.name)
        print(f"{'Trained' if member in untrained else 'Reused'} {member.name}, which is {uri}.")
    print(f"The detectors are in {destination}." if members else "detector.members names no detector to train.")
    return destination


def member_of(workspace: Workspace, name: str) -> Member:
    settings = workspace.settings.detector.members[name]
    address = COCO_WEIGHTS_URL if settings.start_from == "coco" else settings.start_from
    start = fetch_weights(address, workspace.root) if address else None
    if start and start.resolve().is_relative_to(workspace.root / TRAIN_DETECTOR.output):
        raise UserError(f"{name} starts from {start}, which this flow replaces. Copy it elsewhere first.")
    for_fingerprint = settings.model_copy(update={"train": settings.train.for_fingerprint()})
    data = [workspace.data_hash(dataset) for dataset in (None, *sorted(settings.extra_data))]
    made_from = (
        name,
        for_fingerprint,
        start and content_hash(start),
        data,
        workspace.settings.data,
        workspace.settings.store,
    )
    return Member(name, settings, start, fingerprint(*made_from, code_version()))


def _trained(workspace: Workspace, member: Member) -> StoragePath | None:
    """A clone has no cache, but `dvc pull` gives it the stage's last output."""
    cached, output = _cached(workspace, member), workspace.root / TRAIN_DETECTOR.output / member.name
    return cached if cached.exists() else output if is_made_from(output, member.key) else None


def _cached(workspace: Workspace, member: Member) -> StoragePath:
    return workspace.kept / "detectors" / member.key


def detector_tasks(workspace: Workspace, members: list[Member]) -> list[DetectorTask]:
    prepared = prepared_data(workspace)
    if "tubes" in prepared.dataset.manifest.sources:
        log.warning("Tube datasets label only the actors, so the detector will learn to overlook everyone else.")
    names = {name for member in members for name in member.settings.extra_data}
    extras = {name: extra_data(workspace, name) for name in sorted(names)}
    return [
        DetectorTask(one.settings, prepared, workspace.settings.store, extras, one.start, one.seed) for one in members
    ]


def _train(workspace: Workspace, members: list[Member]) -> None:
    tasks = detector_tasks(workspace, members)
    with tracked(workspace, "train-detector") as parent, ExitStack() as unfinished:
        train_on_cluster(
            [
                _training(workspace, member, task, parent, unfinished.enter_context(ExitStack()))
                for member, task in zip(members, tasks, strict=True)
            ]
        )


def _training(
    workspace: Workspace, member: Member, task: DetectorTask, parent: TrackedRun, own: ExitStack
) -> TrainingSpec:
    """Its run and its checkpoints end with `own`, as soon as it is done, whatever becomes of the others."""
    checkpoints = own.enter_context(checkpoints_of(workspace, member.key))
    params = flatten({"detector": member.settings.model_dump(mode="json")})
    run = own.enter_context(parent.child(member.name, params, attempt(checkpoints)))

    def finish(best: Path) -> None:
        with staged_write(_cached(workspace, member)) as draft:
            shutil.copytree(best, draft)
            mark(draft, member.key)
        run.tag(MODEL_HASH, content_hash(best))
        own.close()

    return TrainingSpec(member.name, task, member.settings.train, member.seed, checkpoints, run, finish)


def _register(workspace: Workspace, name: str, folder: Path) -> str:
    registered = f"{workspace.settings.name}-detector-{name}"
    identity = {MODEL_HASH: content_hash(folder)}
    version = register_once(
        workspace, registered, identity, lambda to: make_bundle(None, Ensemble.from_member(folder), to)
    )
    return f"models:/{registered}/{version}"


if __name__ == "__main__":
    launch(train_detector)
