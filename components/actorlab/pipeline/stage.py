"""What a stage declares, and the record that its result carries."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actorlab.config.settings import Settings
    from actorlab.pipeline.session import Session

RECORD = "made-from.txt"
# The code under every kind of model, for a stage's `code`.
MODEL_CODE = "models/pretrained.py", "models/weights.py", "training", "evaluation", "data", "video"

# By stage, and then by kind of input: the `settings`, `data`, `files` and `code` that decide a result.
type Lineage = dict[str, dict[str, dict[str, Any]]]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One step of the pipeline, with everything that decides its result.

    This is the only place where inputs are declared. The stage's entry in dvc.yaml, its cache key, the name of its
    checkpoints and the lineage of its result all come from it.

    Attributes:
        name: The name of the command, and of the stage in dvc.yaml.
        run: Does the stage's work. Its docstring is the command's help.
        make: Writes just the result, for a later stage that finds it missing. It is None if the user must decide to.
        output: The folder of the result, relative to the workspace.
        dvc_outputs: Its `outs` and `metrics` in dvc.yaml, if it writes more than that folder. They must
            include the result's record. Only a stage without them can take over a result from runs/.
        sections: The sections of params.yaml that it reads.
        arguments: Settings that it also reads, with the values that they have in the pipeline.
        code: The files and folders of the package that decide the result, beside its own module.
        files: Returns the paths and `models:/` URIs that its settings name. Other names, such as a hub's, are skipped.
        extra_datasets: Returns the datasets that it reads beside the main one.
        after: The stages whose results it reads.
        after_if: The stages whose results it reads with some settings only, each with the test for those.
        identity: Returns a hash of what it reads that is known only once the earlier stages have run.
        is_unregistered: Tells whether MLflow's registry lacks what it registered, which DVC cannot see.
    """

    name: str
    run: Callable[[Session], object]
    make: Callable[[Session], Path] | None = None
    output: str | None = None
    dvc_outputs: Mapping[str, list[Any]] | None = None
    sections: tuple[str, ...]
    arguments: Mapping[str, str] = field(default_factory=dict)
    code: tuple[str, ...]
    files: Callable[[Settings, Path], Iterable[str | None]] = lambda settings, root: ()
    extra_datasets: Callable[[Settings], Iterable[str]] = lambda settings: ()
    after: tuple[str, ...] = ()
    after_if: Mapping[str, Callable[[Settings], bool]] = field(default_factory=dict)
    identity: Callable[[Session], str] | None = None
    is_unregistered: Callable[[Session], bool] | None = None

    @property
    def overrides(self) -> list[str]:
        """Its `arguments`, as they are written on a command line."""
        return [f"{key}={value}" for key, value in self.arguments.items()]

    @property
    def command(self) -> str:
        """The command with which DVC runs it."""
        return " ".join(["actorlab", self.name, *self.overrides])

    @property
    def sources(self) -> tuple[str, ...]:
        """All of its code, by paths within the package."""
        return f"pipeline/stages/{self.name.replace('-', '_')}.py", *self.code

    def named_inputs(self, settings: Settings, root: Path) -> dict[str, Path | None]:
        """Return each file or folder that the settings name and that exists, and None for each registered model."""
        found: dict[str, Path | None] = {}
        for address in sorted(set(filter(None, self.files(settings, root)))):
            if address.startswith("models:/"):
                found[address] = None
            elif (path := root / Path(address).expanduser()).exists():
                found[address] = path
        return found


def write_record(folder: Path, key: str, lineage: Lineage) -> None:
    """Write into a result what it was made from: its key on the first line, and then its lineage as JSON."""
    (folder / RECORD).write_text(f"{key}\n{json.dumps(lineage, indent=2, sort_keys=True)}\n")


def recorded_key(folder: Path) -> str | None:
    """Return the key of the result in a folder, or None if it holds none."""
    return (folder / RECORD).read_text().partition("\n")[0] if (folder / RECORD).is_file() else None


def changed_inputs(folder: Path, lineage: Lineage) -> list[str]:
    """Name the inputs in which `lineage` differs from that of the result in a folder."""
    text = (folder / RECORD).read_text().partition("\n")[2] if (folder / RECORD).is_file() else ""
    if not text:
        return []

    def by_name(inputs: Lineage) -> dict[str, Any]:
        return {name: value for kinds in inputs.values() for kind in kinds.values() for name, value in kind.items()}

    before, now = by_name(json.loads(text)), by_name(lineage)
    return sorted(name for name in before.keys() & now.keys() if before[name] != now[name])
