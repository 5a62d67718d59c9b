"""A workspace: its settings, its data, and where each result goes."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from actorlab.config.settings import Settings, read_params, settings_from
from actorlab.core.artifacts import content_hash
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.core.paths import RemotePath, StoragePath
from actorlab.core.section import fingerprint
from actorlab.data.dataset import MANIFEST
from actorlab.models.action.backbones.custom import read_backbone_code
from actorlab.models.detection.proposals import ProposalSources
from actorlab.runtime.dvc.data import DataVersion
from actorlab.runtime.environment import job_has_working_dir, shared_storage
from actorlab.runtime.layout import (
    CACHE,
    DATA,
    EXTERNAL,
    STORE,
    code_version,
    find_workspace,
    locked,
    note_code_version,
    source_hash,
)
from actorlab.runtime.locating import require_trusted
from actorlab.runtime.ray.executor import map_on_cluster
from actorlab.runtime.results import fetch_if_newer, is_made_from, made_at, mark, publish
from actorlab.runtime.shipping import pack, pull_inputs, unpacked
from actorlab.runtime.stages import READ_LATER, TRAIN_ACTION, TRAIN_DETECTOR, Stage

FEATURE_CODE = "video", "models"
NAMES_OF_FILES = ".start_from", ".model", ".file", "backbone.name"


class Workspace:
    """A result is named by a key of its data and settings, so a flow never picks up another's by mistake."""

    def __init__(self, overrides: Sequence[str] | None = None, root: Path | None = None) -> None:
        """By default, the workspace that holds the current folder."""
        root = root or find_workspace(Path.cwd())
        if root is None:
            raise UserError(f"{Path.cwd()} is not in a workspace. Make one with `actorlab init DIR`, and go there.")
        note_code_version(root)
        # Read once, so that editing the file does not change a flow that is running.
        self._open(root, shared_storage(), read_params(root / "params.yaml"), tuple(overrides or ()))
        if job_has_working_dir():
            pull_inputs(root)

    def _open(
        self,
        root: Path,
        shared: RemotePath | None,
        params: dict[str, Any],
        overrides: tuple[str, ...],
        packed: RemotePath | None = None,
    ) -> None:
        self.root, self.storage, self._packed = root, shared, packed
        self._params, self._overrides = params, overrides
        self.settings = settings_from(params, overrides)
        self.kept: StoragePath = self.storage or root / CACHE  # what is costly to make, and is named by its content
        self.store: StoragePath = self.kept / STORE.name
        self.features = self.kept / "features" / source_hash(*FEATURE_CODE)
        self.detections = self.kept / "proposals" / source_hash(*FEATURE_CODE)
        self.chances = self.kept / "chances" / source_hash(*FEATURE_CODE)

    def changed(self, *overrides: str) -> Workspace:
        """With these settings on top. The data's files are hashed once for both."""
        other = object.__new__(Workspace)
        vars(other).update(vars(self))
        other.data_version, other._data_hashes = self.data_version, self._data_hashes
        other._overrides = (*self._overrides, *overrides)
        other.settings = settings_from(self._params, other._overrides)
        for decided_by_settings in ("dataset_folder", "lineup"):
            vars(other).pop(decided_by_settings, None)
        return other

    def let_travel(self, scratch: StoragePath) -> None:
        """From now on it can be pickled to a node that does not share its disk, with the results that it has now."""
        if isinstance(scratch, RemotePath):
            self._packed = scratch / f"workspace-{uuid.uuid4().hex}"
            pack(self.root, self.data_version, self._packed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._packed is None:
            return super().__reduce_ex__(protocol)
        return _arrived, (self._packed, self.storage, self._params, self._overrides)

    @cached_property
    def dataset_folder(self) -> Path:
        chosen, found = self.settings.data.dataset, self._datasets
        if chosen is None:  # data/ itself comes first, and extra datasets last
            others = [name for name in found if name not in self.settings.extra_datasets()]
            found = ["."] if "." in found else others or found
        if chosen in found or (chosen is None and len(found) == 1):
            return self.root / DATA / (chosen or found[0])
        raise UserError(
            f"Set data.dataset to one of the datasets in {self.root / DATA}: {', '.join(map(repr, found))}."
        )

    def extra_folder(self, name: str) -> Path:
        others = [one for one in self._datasets if self.root / DATA / one != self.dataset_folder]
        if name not in others:
            raise UserError(
                f"extra_data names {name}, but beside the main dataset {self.root / DATA} has only {others}. "
                f"Import it with `--out data/{name}`."
            )
        return self.root / DATA / name

    @cached_property
    def data_version(self) -> DataVersion:
        assert self.dataset_folder.exists()
        return DataVersion.of(self.root)

    def data_hash(self, extra: str | None = None) -> str:
        """Of the main dataset or an extra one alone, so that adding another beside it retrains nothing."""
        return self._data_hashes[self.extra_folder(extra) if extra else self.dataset_folder]

    def key(self, stage: Stage, settings: Settings | None = None) -> str:
        settings = settings or self.settings
        sections = stage.sections_for(settings.trains_on_proposals)
        data = [self.data_hash(name) for name in (None, *self.settings.extra_datasets(sections))]
        return fingerprint(stage.name, data, [getattr(settings, name) for name in sections])

    def find(self, stage: Stage) -> Path | None:
        """This stage's latest result for the present data and settings."""
        places = self.root / stage.output, self._side_folder(stage)
        fitting = [folder for folder in places if is_made_from(folder, self.key(stage))]
        if "DVC_STAGE" in os.environ and fitting:  # its own output is what dvc.lock records
            return fitting[0]
        latest = max(fitting, key=made_at, default=None)
        if self.storage:  # a flow on another machine may have made it
            return fetch_if_newer(self.storage / self._published_name(stage), places[1], than=latest) or latest
        return latest

    @cached_property
    def lineup(self) -> ProposalSources:
        """The members whose boxes `propose` fuses."""
        settings, trained = self.settings.propose, {}
        wanted = settings.active_members(self.settings.detector.members).keys() & self.settings.detector.members
        if wanted and settings.boxes == "detector":
            folder = self.find(TRAIN_DETECTOR)
            if folder is None:
                raise UserError(
                    "No detector has been trained on this data with these settings. "
                    "Run `dvc repro` or `actorlab train-detector`, which reuses the members that have not changed."
                )
            trained = {name: folder / name for name in wanted}
        return ProposalSources.from_settings(settings, trained, self.root, self.detections, map_on_cluster)

    def model_folder(self, trust_code: bool = False) -> Path:
        """The folder that `model` names, or else the training for these settings. Only that one's code is trusted."""
        folder = Path(self.settings.model).resolve() if self.settings.model else self.find(TRAIN_ACTION)
        if folder is None:
            raise UserError(
                "No model has been trained on this data with these settings. "
                "Run `dvc repro` or `actorlab train-action`, or name a model with model=FOLDER."
            )
        own = (self.root / TRAIN_ACTION.output).resolve(), self._side_folder(TRAIN_ACTION).resolve()
        require_trusted(
            folder, trust_code or (folder.resolve() in own and is_made_from(folder, self.key(TRAIN_ACTION)))
        )
        return folder

    def destination(self, stage: Stage) -> Path:
        """DVC's output if DVC is asking, or if it is vacant and params.yaml describes it. Otherwise under runs/."""
        output = self.root / stage.output
        if os.environ.get("DVC_STAGE") == stage.name:
            return output
        filed = settings_from(self._params, ()) if self._overrides else self.settings
        as_filed = self.key(stage) == self.key(stage, filed.model_copy(update={"split": "val"}))
        return output if as_filed and not output.exists() else self._side_folder(stage)

    def locking(self, stage: Stage) -> AbstractContextManager[None]:
        """Hold this to find or make a stage's result and read it, so that no other command replaces it meanwhile."""
        return locked(self.root, self._side_folder(stage).name)

    @contextmanager
    def writing(self, stage: Stage, destination: Path) -> Iterator[Path]:
        """Yield a folder to make, which becomes this stage's result."""
        with atomic_write(destination) as draft:
            yield draft
            mark(draft, self.key(stage))
            if self.storage and stage in READ_LATER:
                publish(draft, self.storage / self._published_name(stage))

    def _published_name(self, stage: Stage) -> str:
        """Others use the same storage, so this also has the code, and the files that the settings name."""
        sections = stage.sections_for(self.settings.trains_on_proposals)
        own = {key: value for key, value in self.settings.flat().items() if key.partition(".")[0] in sections}
        named = [self.root / value for key, value in own.items() if value and key.endswith(NAMES_OF_FILES)]
        backbone = read_backbone_code(own.get("action.backbone.name", ""), self.root)
        files = [content_hash(path) for path in named if path.exists()]
        return f"results/{stage.name}-{fingerprint(self.key(stage), code_version(), backbone, files)}"

    def _side_folder(self, stage: Stage) -> Path:
        return self.root / "runs" / f"{stage.name}-{self.key(stage)[:10]}"

    @cached_property
    def _datasets(self) -> list[str]:
        data = self.root / DATA
        manifests = [*data.glob(MANIFEST), *data.glob(f"*/{MANIFEST}")]
        if not manifests:
            raise UserError(f"There is no dataset in {data}. Run `actorlab import ... --out data`, or `dvc pull`.")
        return sorted(path.parent.relative_to(data).as_posix() for path in manifests)

    @cached_property
    def _data_hashes(self) -> dict[Path, str]:
        files: dict[str, dict[str, str]] = {name: {} for name in (*self._datasets, ".", EXTERNAL)}
        skipped = len(str(self.root / DATA)) + 1
        for path, md5 in self.data_version.files.items():
            name = str(path)[skipped:]
            files.get(name.partition("/")[0], files["."])[name] = md5
        return {self.root / DATA / name: fingerprint(hashes) for name, hashes in files.items()}


def _arrived(packed: RemotePath, shared: RemotePath, params: dict[str, Any], overrides: tuple[str, ...]) -> Workspace:
    workspace = object.__new__(Workspace)
    workspace._open(unpacked(packed), shared, params, overrides, packed)
    return workspace
