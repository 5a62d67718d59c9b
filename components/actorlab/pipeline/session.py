"""The session: a workspace's settings and data, with the keys and the results of its stages."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from actorlab.config.settings import Settings, flatten
from actorlab.core.artifacts import content_hash
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.core.paths import RemotePath, StoragePath
from actorlab.core.section import fingerprint
from actorlab.data.dataset import PreparedDataset
from actorlab.models.action.model import require_trusted
from actorlab.models.detection.proposals import Proposals, ProposalSources
from actorlab.models.weights import fetch_weights
from actorlab.pipeline import version1
from actorlab.pipeline.datasets import refill_store
from actorlab.pipeline.shipping import pack, pull_inputs, unpacked
from actorlab.pipeline.stage import RECORD, Lineage, Stage, changed_inputs, recorded_key, write_record
from actorlab.pipeline.stages import get_stage
from actorlab.runtime.environment import job_has_working_dir
from actorlab.runtime.layout import locked, source_hash
from actorlab.runtime.mlflow.registry import local_copy
from actorlab.runtime.ray.executor import map_on_cluster
from actorlab.runtime.workspace import Workspace

CHANGES_SHOWN = 5


class Session(Workspace):
    """What a stage is given. It finds results by a key of all their inputs, so a stale one is never taken as fresh.

    Stages do not import each other. They ask the session for an earlier result, with `prepared`, `proposals`,
    `model_folder` or, for any stage, `result`.
    """

    def __init__(self, overrides: Sequence[str] | None = None, root: Path | None = None, trust_code: bool = False):
        super().__init__(overrides, root)
        self.trust_code = trust_code
        self.dvc_stage = os.environ.get("DVC_STAGE")  # the stage whose output dvc.lock is about to record
        self._packed: RemotePath | None = None
        if job_has_working_dir():
            pull_inputs(self.root)

    def lineage(self, name: str) -> Lineage:
        """Return the inputs of a stage, and of all the stages whose results reach it."""
        stage = get_stage(name)
        arguments = {key: getattr(self.settings, key) for key in stage.arguments}
        return self._lineage(stage) | {name: self._inputs(stage) | {"arguments": arguments}}

    def key(self, name: str) -> str:
        """Hash everything that decides a stage's result. The key names the result, its caches and its checkpoints."""
        lineage = self.lineage(name)
        return fingerprint(lineage, [stage.identity(self) for stage in map(get_stage, lineage) if stage.identity])

    def find(self, name: str) -> Path | None:
        """Return a stage's latest result for the present inputs, if there is one."""
        key, output, side = self.key(name), self.output(name), self._side_folder(name)
        found = [folder for folder in (output, side) if recorded_key(folder) == key]
        if self.dvc_stage and found:  # DVC's output is what dvc.lock records
            return found[0]
        latest = max(found, key=_made_at, default=None)
        # A job on another machine may have made a newer one.
        published_at = self._published(name).modified_time() if self.storage else None
        if published_at is not None and (latest is None or published_at > _made_at(latest)):
            with atomic_write(side) as draft:
                self._published(name).download(draft)
                os.utime(draft / RECORD, (published_at, published_at))
            return side
        return latest or version1.find_result(self, name)

    @contextmanager
    def result(self, name: str) -> Iterator[Path]:
        """Yield a stage's result, which is made now if it is missing and needs no decision of the user's."""
        make = get_stage(name).make
        with self.locking(name):
            if (folder := self.find(name) or (make and make(self))) is None:
                raise UserError(self._explain_missing(name))
            yield folder

    def prepared(self) -> PreparedDataset:
        """Return the dataset as `prepare` splits it, with every video in the clip store."""
        with self.result("prepare") as folder:
            prepared = PreparedDataset.load(folder, self.store)
        refill_store(self, prepared.dataset)
        return prepared

    def proposals(self) -> Proposals:
        """Return the boxes that `propose` finds on the split that the settings name."""
        with self.result("propose") as folder:
            return Proposals.load(folder)

    @cached_property
    def proposal_sources(self) -> ProposalSources:
        """The detectors and files whose boxes `propose` fuses."""
        trained = {}
        if members := trained_proposers(self.settings):
            with self.result("train-detector") as folder:
                trained = {name: folder / name for name in members}
        return ProposalSources.from_settings(self.settings.propose, trained, self.root, self.detections, map_on_cluster)

    def model_folder(self) -> Path:
        """Return the folder that `model` names, or else the model that was trained from the present inputs.

        Only the latter's custom backbone runs without `trust_code`.
        """
        if self.settings.model is None:
            with self.result("train-action") as folder:
                return folder
        folder = Path(self.settings.model).resolve()
        require_trusted(folder, self.trust_code, lambda: self._is_own_model(folder))
        return folder

    def starting_weights(self) -> Path | None:
        """Return the file or folder that `action.start_from` names, downloaded if need be."""
        address = self.settings.action.start_from
        if address and address.startswith("models:/"):
            return local_copy(address, self.root)
        return fetch_weights(address, self.root) if address else None

    def output(self, name: str) -> Path:
        """Return the folder in which DVC keeps a stage's result."""
        output = get_stage(name).output
        assert output, f"{name} leaves no result"
        return self.root / output

    def destination(self, name: str) -> Path:
        """Return where a stage's result goes: DVC's output, or else a folder under runs/.

        DVC's output is taken if the stage is being recorded, or if it is vacant and params.yaml describes the result.
        """
        output, side = self.output(name), self._side_folder(name)  # this hashes the inputs, before any work
        if self.dvc_stage == name or (not output.exists() and self.follows_params(name)):
            return output
        return side

    def follows_params(self, name: str, *overrides: str) -> bool:
        """Tell whether a stage has the inputs that it would have with params.yaml and these overrides alone."""
        return self.lineage(name) == self.without_overrides().changed("split=val", *overrides).lineage(name)

    def locking(self, name: str) -> AbstractContextManager[None]:
        """Keep other commands from replacing a stage's result while it is being made or read."""
        return locked(self.root, self._side_folder(name).name)

    @contextmanager
    def writing(self, name: str, destination: Path, publish: bool = True) -> Iterator[Path]:
        """Yield a folder to make, which becomes a stage's result. With shared storage, other machines get a copy."""
        with atomic_write(destination) as draft:
            yield draft
            write_record(draft, self.key(name), self.lineage(name))
            if self.storage and publish:
                self._published(name).upload(draft)
                # By the storage's clock, so that the result is never older than its own copy.
                published_at = self._published(name).modified_time() or 0
                os.utime(draft / RECORD, (published_at, published_at))

    def pack_for_nodes(self, scratch: StoragePath) -> None:
        """Let the session be pickled to nodes that do not share its disk, with the results that it has now."""
        if isinstance(scratch, RemotePath):
            self._packed = scratch / f"workspace-{uuid.uuid4().hex}"
            pack(self.root, self.data_version, self._packed)

    def __getstate__(self) -> dict[str, Any]:
        if self._packed is None:
            return vars(self)
        return {name: value for name, value in vars(self).items() if name not in self._cached_names()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._packed:
            self.root = unpacked(self._packed)

    def for_dvc(self, name: str) -> Self:
        """Return the session with which a stage runs in the pipeline, and writes to DVC's output."""
        session = self.changed(*get_stage(name).overrides)
        session.dvc_stage = name
        return session

    def _lineage(self, stage: Stage) -> Lineage:
        earlier = [*stage.after, *(name for name, is_read in stage.after_if.items() if is_read(self.settings))]
        lineage: Lineage = {}
        for name in earlier:
            lineage |= self._lineage(get_stage(name))
        return lineage | {stage.name: self._inputs(stage)}

    @cached_property
    def _known_inputs(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Inputs are hashed once, so that a file that is edited during a training does not change its key."""
        return {}

    def _inputs(self, stage: Stage) -> dict[str, dict[str, Any]]:
        if stage.name not in self._known_inputs:
            settings = _deciding_settings(self.settings, stage.sections)
            extras = sorted(set(stage.extra_datasets(self.settings)))
            self._known_inputs[stage.name] = {
                "settings": flatten(settings),
                "data": {"the dataset": self.data_hash(), **{f"data/{one}": self.data_hash(one) for one in extras}},
                # An installed backbone goes by its path within site-packages, which is the same on every machine.
                "files": {
                    address.rpartition("site-packages/")[2]: self._hash(address, path)
                    for address, path in stage.named_inputs(self.settings, self.root).items()
                },
                "code": {f"actorlab's code for {stage.name}": source_hash(*stage.sources)},
            }
        return self._known_inputs[stage.name]

    def _hash(self, address: str, path: Path | None) -> str:
        path = path or local_copy(address, self.root)
        if path.is_file():
            return content_hash(path)
        files = [file for file in path.rglob("*") if file.is_file() and not _is_incidental(file.relative_to(path))]
        return fingerprint({str(file.relative_to(path)): content_hash(file) for file in files})

    def _is_own_model(self, folder: Path) -> bool:
        return (found := self.find("train-action")) is not None and found.resolve() == folder

    def _side_folder(self, name: str) -> Path:
        return self.root / "runs" / f"{name}-{self.key(name)[:10]}"

    def _published(self, name: str) -> RemotePath:
        assert self.storage
        return self.storage / "results" / f"{name}-{self.key(name)}"

    def _explain_missing(self, name: str) -> str:
        what = "detector" if name == "train-detector" else "model"
        message = f"No {what} has been trained on this data with these settings, files and code."
        if changes := changed_inputs(self.output(name), self.lineage(name)):
            more = f" and {len(changes) - CHANGES_SHOWN} more" if len(changes) > CHANGES_SHOWN else ""
            message += f" The one in {self.output(name)} differs in {', '.join(changes[:CHANGES_SHOWN])}{more}."
        other = ", or name a model with model=FOLDER" if what == "model" else ""
        return f"{message} Run `actorlab run` or `actorlab {name}`{other}."


def trained_proposers(settings: Settings) -> list[str]:
    """Return the members of `train-detector` whose boxes `propose` fuses."""
    members = settings.detector.members
    fused = settings.propose.active_members(members) if settings.propose.boxes == "detector" else ()
    return [name for name in fused if name in members]


def _deciding_settings(settings: Settings, sections: Sequence[str]) -> dict[str, Any]:
    """Leave out what only says how the work is done, such as the number of loaders, and what no member inherits."""
    tree = settings.for_fingerprint().model_dump(mode="json", include=set(sections))
    if "detector" in tree:
        tree["detector"] = {
            "members": {
                name: member.model_copy(update={"train": member.train.for_fingerprint()}).model_dump(mode="json")
                for name, member in settings.detector.members.items()
            }
        }
    return tree


def _made_at(folder: Path) -> float:
    return (folder / RECORD).stat().st_mtime


def _is_incidental(path: Path) -> bool:
    """Hidden files, bytecode and a result's own record come and go without changing what a folder holds."""
    return path.name == RECORD or any(part.startswith(".") or part == "__pycache__" for part in path.parts)
