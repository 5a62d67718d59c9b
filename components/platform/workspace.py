"""A workspace: its settings, its data, and where each result goes."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from actorlab.components.atomic import replacing
from actorlab.components.data.dataset import MANIFEST
from actorlab.components.detection.hub import detector_identity
from actorlab.components.errors import UserError
from actorlab.components.platform.stages import TRAIN_ACTION, Stage
from actorlab.components.platform.versioning import (
    CACHE,
    DATA,
    STORE,
    DataVersion,
    code_version,
    find_workspace,
    note_code_version,
)
from actorlab.components.section import fingerprint
from actorlab.components.settings import Settings, load_settings

KEY_FILE = "made-from.txt"


class Workspace:
    """A result is named by a key of its data and settings, so a flow never picks up another's by mistake."""

    def __init__(self, overrides: Sequence[str] | None = None) -> None:
        """The workspace that holds the current folder."""
        root = find_workspace(Path.cwd())
        if root is None:
            raise UserError(f"{Path.cwd()} is not in a workspace. Make one with `actorlab init DIR`, and go there.")
        note_code_version(root)
        self.root = root
        self.settings = load_settings(root / "params.yaml", overrides or ())
        self._overridden = bool(overrides)
        self.cache, self.store = root / CACHE, root / STORE

    @cached_property
    def dataset_folder(self) -> Path:
        data, chosen = self.root / DATA, self.settings.data.dataset
        found = [
            path.parent.relative_to(data).as_posix() for path in [*data.glob(MANIFEST), *data.glob(f"*/{MANIFEST}")]
        ]
        if not found:
            raise UserError(f"There is no dataset in {data}. Run `actorlab import ... --out data`, or `dvc pull`.")
        if chosen in found or (chosen is None and len(found) == 1):
            return data / (chosen or found[0])
        raise UserError(f"Set data.dataset to one of the datasets in {data}: {', '.join(map(repr, sorted(found)))}.")

    @cached_property
    def data_version(self) -> DataVersion:
        assert self.dataset_folder.exists()
        return DataVersion.of(self.root)

    def key(self, stage: Stage, settings: Settings | None = None) -> str:
        settings = settings or self.settings
        sections = [getattr(settings, name) for name in stage.sections]
        if "propose" in stage.sections:
            sections.append(detector_identity(settings.propose.detector))
        return fingerprint(stage.name, self.data_version.hash, sections)

    def find(self, stage: Stage) -> Path | None:
        """This stage's latest result for the present data and settings."""
        marks = [folder / KEY_FILE for folder in (self.root / stage.output, self._side_folder(stage))]
        fitting = [mark for mark in marks if mark.is_file() and mark.read_text().strip() == self.key(stage)]
        return max(fitting, key=lambda mark: mark.stat().st_mtime).parent if fitting else None

    def model_folder(self) -> Path:
        folder = Path(self.settings.model).resolve() if self.settings.model else self.find(TRAIN_ACTION)
        if folder is None:
            raise UserError(
                "No model has been trained on this data with these settings. "
                "Run `dvc repro` or `actorlab train-action`, or name a model with model=FOLDER."
            )
        return folder

    def destination(self, stage: Stage) -> Path:
        """DVC's output if DVC is asking, or if it is vacant and params.yaml describes it. Otherwise under runs/."""
        output = self.root / stage.output
        if os.environ.get("DVC_STAGE") == stage.name:
            return output
        filed = load_settings(self.root / "params.yaml") if self._overridden else self.settings
        as_filed = self.key(stage) == self.key(stage, filed.model_copy(update={"split": "val"}))
        return output if as_filed and not output.exists() else self._side_folder(stage)

    @contextmanager
    def writing(self, stage: Stage, destination: Path) -> Iterator[Path]:
        """Yield a folder to make, which becomes this stage's result."""
        with replacing(destination) as draft:
            yield draft
            (draft / KEY_FILE).write_text(self.key(stage) + "\n")

    @contextmanager
    def checkpoints(self, stage: Stage) -> Iterator[Path]:
        """A folder that only the same data, settings and code come back to, until the training ends well."""
        essence = self.settings.model_copy(update={"train": self.settings.train.essence()})
        folder = self.cache / "checkpoints" / fingerprint(self.key(stage, essence), code_version())
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError("The very same training is already running in this workspace.") from None
            yield folder
            shutil.rmtree(folder)

    def _side_folder(self, stage: Stage) -> Path:
        return self.root / "runs" / f"{stage.name}-{self.key(stage)[:10]}"
