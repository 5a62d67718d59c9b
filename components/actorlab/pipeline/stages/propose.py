"""The `propose` stage, which finds the people on a split's keyframes and scores the detectors."""

from pathlib import Path

from actorlab.config.settings import Settings
from actorlab.core.atomic import atomic_write
from actorlab.models.detection.proposals import Proposer
from actorlab.pipeline.session import Session, trained_proposers
from actorlab.pipeline.stage import MODEL_CODE, Stage
from actorlab.reports.detection import write_detection_report
from actorlab.runtime.mlflow.tracking import metric_names, tracked

REPORT = "reports/detector"


def propose(session: Session) -> None:
    """Find the people on a split's keyframes with every member, fuse their boxes, and score them all."""
    prepared, sources, split = session.prepared(), session.proposal_sources.sources, session.settings.split
    proposer = Proposer(prepared, session.proposal_sources, session.settings.propose)
    with tracked(session, STAGE.name) as run, session.locking(STAGE.name):
        destination = write_proposals(session, proposer)
        fusion = proposer.assess(split, sources)
        members = {name: proposer.assess(split, [name]) if len(sources) > 1 else fusion for name in sources}
        report = session.root / REPORT if destination == session.output(STAGE.name) else destination / "report"
        with atomic_write(report) as draft:
            write_detection_report(draft, fusion, members, prepared.entries, split)
        by_prefix = {f"/{key}": members[name] for name, key in metric_names(members).items()}
        for prefix, metrics in {"": fusion, **by_prefix}.items():
            run.report(0, {f"{split}/detector{prefix}/{key}": value for key, value in metrics.summary.items()})
        run.attach(report, "report")
    ap, miss_rate = fusion.summary["ap"], fusion.summary["mmr"]
    print(f"AP {ap:.4f} and log-average miss rate (mMR) {miss_rate:.4f} on {split}: {report / 'index.html'}")


def write_proposals(session: Session, proposer: Proposer | None = None) -> Path:
    """Fuse the members' boxes, and return the folder of the result."""
    settings = session.settings
    proposer = proposer or Proposer(session.prepared(), session.proposal_sources, settings.propose)
    proposals, destination = proposer.proposals(settings.split, settings.store), session.destination(STAGE.name)
    with session.writing(STAGE.name, destination) as draft:
        proposals.save(draft)
    found = f"{len(proposals.people):,} people on {len(proposals.keyframes):,} {settings.split} keyframes"
    print(f"Proposed {found} from {proposals.card.origin} in {destination}.")
    return destination


def _ready_made_sources(settings: Settings, root: Path) -> list[str | None]:
    members = settings.propose.active_members({}) if settings.propose.boxes == "detector" else {}
    return [member.model or member.file for member in members.values()]


STAGE = Stage(
    name="propose",
    run=propose,
    make=write_proposals,
    output="proposals",
    dvc_outputs={"outs": ["proposals", f"{REPORT}/index.html"], "metrics": [f"{REPORT}/metrics.json"]},
    sections=("propose",),
    arguments={"split": "val"},
    code=("models/detection", *MODEL_CODE),
    files=_ready_made_sources,
    after=("prepare",),
    after_if={"train-detector": lambda settings: bool(trained_proposers(settings))},
    # On a GPU, two trainings from the same inputs give different weights.
    identity=lambda session: session.proposal_sources.identity,
)
