#!/usr/bin/env python3
"""Prepared keyframes and detectors in; fused boxes of people, and a report on them, out."""

from pathlib import Path

from actorlab.cli.launch import Overrides, launch
from actorlab.core.atomic import atomic_write
from actorlab.models.detection.proposals import Proposals, Proposer
from actorlab.pipeline.stages.prepare import prepared_data
from actorlab.reports.detection import write_detection_report
from actorlab.runtime.mlflow.tracking import metric_names, tracked
from actorlab.runtime.stages import PROPOSE
from actorlab.runtime.workspace import Workspace

REPORT = "reports/detector"


def propose(overrides: Overrides = None) -> Path:
    """Find the people on a split's keyframes with every member, fuse their boxes, and score them all."""
    workspace = Workspace(overrides)
    prepared, lineup, split = prepared_data(workspace), workspace.lineup, workspace.settings.split
    proposer = Proposer(prepared, lineup, workspace.settings.propose)
    with tracked(workspace, "propose") as run, workspace.locking(PROPOSE):
        destination = _propose(workspace, proposer)
        fusion = proposer.assess(split, lineup.sources)
        members = {
            name: proposer.assess(split, [name]) if len(lineup.sources) > 1 else fusion for name in lineup.sources
        }
        report = workspace.root / REPORT if destination == workspace.root / PROPOSE.output else destination / "report"
        with atomic_write(report) as draft:
            write_detection_report(draft, fusion, members, prepared.entries, split)
        by_prefix = {f"/{key}": members[name] for name, key in metric_names(members).items()}
        for prefix, one in {"": fusion, **by_prefix}.items():
            run.report(0, {f"{split}/detector{prefix}/{key}": value for key, value in one.summary.items()})
        run.attach(report, "report")
    print(f"AP {fusion.summary['ap']:.4f} and mMR {fusion.summary['mmr']:.4f} on {split}: {report / 'index.html'}")
    return destination


def proposals_for(workspace: Workspace) -> Proposals:
    """For the later flows: the boxes that `propose` makes, made now if they are missing or a member has changed."""
    with workspace.locking(PROPOSE):
        found = Proposals.load(folder) if (folder := workspace.find(PROPOSE)) else None
        if found and found.card.lineup == workspace.lineup.identity:
            return found
        proposer = Proposer(prepared_data(workspace), workspace.lineup, workspace.settings.propose)
        return Proposals.load(_propose(workspace, proposer))


def _propose(workspace: Workspace, proposer: Proposer) -> Path:
    settings = workspace.settings
    proposals = proposer.proposals(settings.split, settings.store)
    destination = workspace.destination(PROPOSE)
    with workspace.writing(PROPOSE, destination) as draft:
        proposals.save(draft)
    found = f"{len(proposals.people):,} people on {len(proposals.keyframes):,} {settings.split} keyframes"
    print(f"Proposed {found} from {proposals.card.origin} in {destination}.")
    return destination


if __name__ == "__main__":
    launch(propose)
