"""The keys by which release 0.1.0 named results, checkpoints and sweeps, so that what it stored is still found.

That release hashed the settings and the data into a result's key, and the named files and the code into other keys.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from actorlab.config.settings import Settings
from actorlab.core.artifacts import content_hash
from actorlab.core.section import fingerprint
from actorlab.models.action.backbones.custom import read_backbone_code
from actorlab.pipeline.stage import recorded_key
from actorlab.pipeline.stages import get_stage

if TYPE_CHECKING:
    from actorlab.pipeline.session import Session

CODE_VERSION = "0.1.0+3dc7abd9ea5e"
TRAINING_KEY_FILE = "training-key.txt"
DETECTOR = "data", "store", "detector"
ACTION = "data", "store", "seed", "clip", "action", "train"
SECTIONS = {
    "train-detector": DETECTOR,
    "bank": ACTION,
    "train-action": ACTION,
    "evaluate": (*DETECTOR, "propose", "split", *ACTION, "rescore", "evaluate", "model"),
}


def find_result(session: Session, stage: str) -> Path | None:
    """Return what that release trained from the present data, settings and files. Cheaper results are made again."""
    if stage not in ("train-detector", "bank", "train-action"):
        return None
    key, output = _result_key(session, stage, session.settings), session.output(stage)
    for folder in (output, session.root / "runs" / f"{stage}-{key[:10]}"):
        if recorded_key(folder) == key and _has_same_files(session, stage, folder):
            return folder
    return None


def member_key(session: Session, name: str, start: Path | None) -> str:
    """Return the key of one detector's training."""
    settings, member = session.settings, session.settings.detector.members[name]
    deciding = member.model_copy(update={"train": member.train.for_fingerprint()})
    data = [session.data_hash(dataset) for dataset in (None, *sorted(member.extra_data))]
    return fingerprint(name, deciding, start and content_hash(start), data, settings.data, settings.store, CODE_VERSION)


def resumable_key(session: Session, bank: Path | None) -> str | None:
    """Return the key of the action model's checkpoints, unless it now reads another bank than they were made with."""
    return _training_key(session) if bank is None or (bank / TRAINING_KEY_FILE).exists() else None


def action_trial_key(trial: Session) -> str:
    """Return the key of a trial in a sweep of the action model."""
    scoring = _result_key(trial, "evaluate", trial.settings.for_fingerprint())
    return fingerprint(_training_key(trial), scoring, trial.proposal_sources.identity)


def _result_key(session: Session, stage: str, settings: Settings) -> str:
    sections: tuple[str, ...] = SECTIONS[stage]
    if settings.trains_on_proposals and "train" in sections:
        sections = (*sections, "detector", "propose")
    data = [session.data_hash(name) for name in (None, *settings.extra_datasets(sections))]
    return fingerprint(stage, data, [getattr(settings, name) for name in sections])


def _training_key(session: Session) -> str:
    settings, backbone = session.settings, session.settings.action.backbone.name
    paths = session.starting_weights(), session.root / backbone
    return fingerprint(
        _result_key(session, "train-action", settings.for_fingerprint()),
        [content_hash(path) for path in paths if path and path.exists()],
        read_backbone_code(backbone, session.root),
        session.proposal_sources.identity if settings.trains_on_proposals else None,
    )


def _has_same_files(session: Session, stage: str, folder: Path) -> bool:
    if stage == "train-detector":
        paths = get_stage(stage).named_inputs(session.settings, session.root)
        return all(
            recorded_key(folder / name) == member_key(session, name, paths[member.start_from])
            for name, member in session.settings.detector.members.items()
            if member.start_from and member.start_from in paths
        )
    if not any(inputs["files"] for inputs in session.lineage(stage).values()):
        return True
    # Only a bank recorded the files. DVC's model was trained after DVC's bank; of another model, nothing is known.
    record = (session.output("bank") if folder == session.output("train-action") else folder) / TRAINING_KEY_FILE
    return record.is_file() and record.read_text().strip() == _training_key(session)
