#!/usr/bin/env python3
"""Prepared keyframes in, boxes of people out."""

from pathlib import Path

from actorlab.components.data.prepared import Prepared
from actorlab.components.detection.proposals import Proposals, make_proposals
from actorlab.components.platform.stages import PROPOSE
from actorlab.components.platform.workspace import Workspace
from actorlab.flows.launch import Overrides, launch
from actorlab.flows.prepare import prepared_data


def propose(overrides: Overrides = None) -> Path:
    """Find the people on a split's keyframes, with the detector or from the labels."""
    workspace = Workspace(overrides)
    return _propose(workspace, prepared_data(workspace))


def proposals_for(workspace: Workspace, prepared: Prepared) -> Proposals:
    """For `evaluate`: what `propose` makes, made now if it is missing."""
    return Proposals.load(workspace.find(PROPOSE) or _propose(workspace, prepared))


def _propose(workspace: Workspace, prepared: Prepared) -> Path:
    settings = workspace.settings
    dataset = prepared.dataset.of_split(settings.split)
    proposals = make_proposals(dataset, prepared.entries, settings.propose, workspace.cache / "proposals")
    destination = workspace.destination(PROPOSE)
    with workspace.writing(PROPOSE, destination) as draft:
        proposals.save(draft)
    found = f"{len(proposals.people):,} people on {len(proposals.keyframes):,} {settings.split} keyframes"
    print(f"Proposed {found} from {settings.propose.origin} in {destination}.")
    return destination


if __name__ == "__main__":
    launch(propose)
