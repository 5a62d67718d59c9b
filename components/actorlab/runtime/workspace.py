"""A workspace's settings, datasets and caches."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from actorlab.config.settings import read_params, settings_from
from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath
from actorlab.core.section import fingerprint
from actorlab.data.dataset import MANIFEST
from actorlab.runtime.dvc.data import DataVersion
from actorlab.runtime.environment import shared_storage
from actorlab.runtime.layout import CACHE, DATA, EXTERNAL, STORE, current_workspace, source_hash

# The code that decides what a network computes from a stored video.
NETWORK_CODE = "video", "models/pretrained.py", "training/hardware.py"


class Workspace:
    """A git and DVC repository, with the settings of its params.yaml and any `key=value` overrides.

    Attributes:
        cache: Holds what is costly to make and is named by its content: `.actorlab/`, or the shared storage.
        store: The clip store.
        features, detections, probabilities: Caches of what networks computed, for the present code.
    """

    def __init__(self, overrides: Sequence[str] | None = None, root: Path | None = None) -> None:
        """Open the workspace at `root` or, by default, the one that holds the current folder."""
        self.root, self.storage = root or current_workspace(), shared_storage()
        # The file is read once, so that editing it does not change a command that is running.
        self._params, self._overrides = read_params(self.root / "params.yaml"), tuple(overrides or ())
        self.settings = settings_from(self._params, self._overrides)
        self.cache: StoragePath = self.storage or self.root / CACHE
        self.store: StoragePath = self.cache / STORE.name
        self.features = self.cache / "features" / source_hash(*NETWORK_CODE, "models/action")
        self.detections = self.cache / "proposals" / source_hash(*NETWORK_CODE, "models/detection")
        self.probabilities = self.cache / "chances" / source_hash(*NETWORK_CODE, "models/action")

    def changed(self, *overrides: str) -> Self:
        """Return a copy with further overrides. The data's files are hashed once for both."""
        return self._with_overrides((*self._overrides, *overrides))

    def without_overrides(self) -> Self:
        """Return a copy with the settings of params.yaml alone."""
        return self._with_overrides(())

    @cached_property
    def dataset_folder(self) -> Path:
        """The main dataset: the one that `data.dataset` names, or else the only one that is not an extra."""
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
        """Return the folder of a dataset that `extra_data` names."""
        others = [one for one in self._datasets if self.root / DATA / one != self.dataset_folder]
        if name not in others:
            raise UserError(
                f"extra_data names {name}, but beside the main dataset {self.root / DATA} has only {others}. "
                f"Import it with `--out data/{name}`."
            )
        return self.root / DATA / name

    @cached_property
    def data_version(self) -> DataVersion:
        """The hashes of data/ as it is now."""
        assert self._datasets
        return DataVersion.of(self.root)

    def data_hash(self, extra: str | None = None) -> str:
        """Hash the main dataset or an extra one alone, so that adding another beside it retrains nothing."""
        return self._data_hashes[self.extra_folder(extra) if extra else self.dataset_folder]

    def _with_overrides(self, overrides: tuple[str, ...]) -> Self:
        other, cached = object.__new__(type(self)), self._cached_names()
        vars(other).update({name: value for name, value in vars(self).items() if name not in cached})
        other._overrides, other.settings = overrides, settings_from(self._params, overrides)
        other.data_version, other._data_hashes = self.data_version, self._data_hashes
        return other

    def _cached_names(self) -> set[str]:
        return {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}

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
