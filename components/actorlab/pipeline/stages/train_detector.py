"""The `train-detector` stage, which trains and registers the members of the detector ensemble."""

import logging
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from actorlab.config.settings import flatten
from actorlab.core.artifacts import content_hash
from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath, fresh_copy, staged_write
from actorlab.inference.bundle import make_bundle
from actorlab.models.detection.ensemble import Ensemble
from actorlab.models.detection.settings import MemberSettings
from actorlab.models.weights import fetch_weights
from actorlab.pipeline import version1
from actorlab.pipeline.checkpoints import attempt_id, claim_checkpoints
from actorlab.pipeline.datasets import extra_dataset
from actorlab.pipeline.session import Session
from actorlab.pipeline.stage import MODEL_CODE, Lineage, Stage, recorded_key, write_record
from actorlab.runtime.mlflow.registry import is_registered, register_once
from actorlab.runtime.mlflow.tracking import INPUTS_KEY, MODEL_HASH, TrackedRun, tracked
from actorlab.runtime.ray.training import TrainingSpec, train_on_cluster

# Every command imports every stage, so what needs torchvision, which takes two seconds, is imported late.
if TYPE_CHECKING:
    from actorlab.models.detection.task import DetectorTask

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member:
    """One detector of the ensemble. Its `key` and `lineage` are those of the stage with no other member."""

    name: str
    settings: MemberSettings
    start: Path | None
    key: str
    lineage: Lineage

    @classmethod
    def named(cls, session: Session, name: str) -> Member:
        """Look a member up in the settings, and fetch its starting weights."""
        from actorlab.models.detection.rcnn.converters import COCO_WEIGHTS_URL

        settings = session.settings.detector.members[name]
        address = COCO_WEIGHTS_URL if settings.start_from == "coco" else settings.start_from
        start = fetch_weights(address, session.root) if address else None
        if start and start.resolve().is_relative_to(session.output(STAGE.name)):
            raise UserError(f"{name} starts from {start}, which this stage replaces. Copy it elsewhere first.")
        alone = session.changed()
        detector = session.settings.detector.model_copy(update={"members": {name: settings}})
        alone.settings = session.settings.model_copy(update={"detector": detector})
        alone.dataset_folder = session.dataset_folder  # the other members' extra datasets are no candidates for it
        return cls(name, settings, start, alone.key(STAGE.name), alone.lineage(STAGE.name))

    @property
    def seed(self) -> int:
        """The seed of its first weights and its sampling."""
        return self.settings.member_seed(self.name)


def train_detector(session: Session) -> None:
    """Train the members that have changed, side by side, and register every member."""
    members = [Member.named(session, name) for name in session.settings.detector.members]
    destination = session.destination(STAGE.name)
    with session.writing(STAGE.name, destination) as draft:
        if untrained := [member for member in members if not _find_trained(session, member)]:
            _train(session, untrained)
        draft.mkdir()
        for member in members:
            with fresh_copy(_find_trained(session, member) or _cached(session, member)) as trained:
                shutil.copytree(trained, draft / member.name)
    for member in members:
        uri = _register(session, member.name, destination / member.name)
        print(f"{'Trained' if member in untrained else 'Reused'} {member.name}, which is {uri}.")
    print(f"The detectors are in {destination}." if members else "detector.members names no detector to train.")


def detector_tasks(session: Session, members: list[Member]) -> list[DetectorTask]:
    """Return what the training loop needs for each member."""
    from actorlab.models.detection.task import DetectorTask

    prepared = session.prepared()
    if "tubes" in prepared.dataset.manifest.sources:
        log.warning("Tube datasets label only the actors, so the detector will learn to overlook everyone else.")
    names = {name for member in members for name in member.settings.extra_data}
    extras = {name: extra_dataset(session, name) for name in sorted(names)}
    return [
        DetectorTask(one.settings, prepared, session.settings.store, extras, one.start, one.seed) for one in members
    ]


def _find_trained(session: Session, member: Member) -> StoragePath | None:
    """A clone has no cache, but `dvc pull` gives it the stage's last output."""
    cached, output = _cached(session, member), session.output(STAGE.name) / member.name
    return cached if cached.exists() else output if recorded_key(output) == member.key else None


def _cached(session: Session, member: Member) -> StoragePath:
    return session.cache / "detectors" / member.key


def _train(session: Session, members: list[Member]) -> None:
    tasks = detector_tasks(session, members)
    with tracked(session, STAGE.name) as parent, ExitStack() as unfinished:
        specs = [
            _training_spec(session, member, task, parent, unfinished.enter_context(ExitStack()))
            for member, task in zip(members, tasks, strict=True)
        ]
        train_on_cluster(specs)


def _training_spec(
    session: Session, member: Member, task: DetectorTask, parent: TrackedRun, own: ExitStack
) -> TrainingSpec:
    """Its run and its checkpoints end with `own`, as soon as it is done, whatever becomes of the other members."""
    old_key = version1.member_key(session, member.name, member.start)
    checkpoints = own.enter_context(claim_checkpoints(session, member.key, old_key))
    params = flatten({"detector": member.settings.model_dump(mode="json")})
    run = own.enter_context(parent.child(member.name, params, attempt_id(checkpoints)))

    def finish(best: Path) -> None:
        with staged_write(_cached(session, member)) as draft:
            shutil.copytree(best, draft)
            write_record(draft, member.key, member.lineage)
        run.tag(MODEL_HASH, content_hash(best))
        run.tag(INPUTS_KEY, member.key)
        own.close()

    return TrainingSpec(member.name, task, member.settings.train, member.seed, checkpoints, run, finish)


def _register(session: Session, member: str, folder: Path) -> str:
    def write_bundle(destination: Path) -> None:
        make_bundle(None, Ensemble.from_member(folder), destination)

    name = _registered_name(session, member)
    return f"models:/{name}/{register_once(session, name, {MODEL_HASH: content_hash(folder)}, write_bundle)}"


def _registered_name(session: Session, member: str) -> str:
    return f"{session.settings.name}-detector-{member}"


def _has_unregistered_member(session: Session) -> bool:
    return not all(
        is_registered(session.root, _registered_name(session, name), content_hash(session.output(STAGE.name) / name))
        for name in session.settings.detector.members
    )


STAGE = Stage(
    name="train-detector",
    run=train_detector,
    output="models/detector",
    # DVC does not delete it before a run, so that a clone reuses the members that have not changed.
    dvc_outputs={"outs": [{"models/detector": {"persist": True}}]},
    sections=("detector",),
    code=("models/detection", *MODEL_CODE),
    files=lambda settings, root: [member.start_from for member in settings.detector.members.values()],
    extra_datasets=lambda settings: settings.extra_datasets(["detector"]),
    after=("prepare",),
    is_unregistered=_has_unregistered_member,
)
