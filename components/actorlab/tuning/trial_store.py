"""The record of a sweep's trials. It is saved at every change, and is all that a sweep needs to go on."""

from typing import Literal

from actorlab.core.artifacts import read_card
from actorlab.core.paths import StoragePath, fresh_copy, staged_write
from actorlab.core.section import Section
from actorlab.tuning.settings import SearchPoint

TRIALS_FILE = "trials.json"


class RungResult(Section):
    progress: int
    step: int
    score: float
    gflops: float


class Trial(Section):
    number: int
    point: SearchPoint
    status: Literal["running", "stopped", "finished", "failed"] = "running"  # a stopped one may yet go on
    readings: tuple[RungResult, ...] = ()
    error: str | None = None

    @property
    def name(self) -> str:
        return f"trial-{self.number:02}"

    @property
    def has_result(self) -> bool:
        """One that failed is tried again when the sweep is: the cause may have been mended."""
        return self.status in ("stopped", "finished")

    @property
    def latest(self) -> RungResult:
        return self.readings[-1]

    @property
    def objective(self) -> float:
        """Scores after different steps do not compare, so a trial that went further counts as better."""
        return len(self.readings) + self.latest.score if self.has_result else 0


class _File(Section):
    format_version: int = 1
    trials: tuple[Trial, ...]


class TrialStore:
    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self.trials: dict[int, Trial] = {}
        if (folder / TRIALS_FILE).exists():
            with fresh_copy(folder / TRIALS_FILE) as path:
                self.trials = {trial.number: trial for trial in read_card(_File, path).trials}

    def record(self, trial: Trial, **changes: object) -> Trial:
        self.trials[trial.number] = trial = trial.model_copy(update=changes)
        with staged_write(self.folder / TRIALS_FILE) as draft:
            draft.write_text(_File(trials=tuple(self.trials.values())).model_dump_json(indent=2), encoding="utf-8")
        return trial

    @property
    def winner(self) -> Trial | None:
        """The best of those that were trained to the end; of equals, the cheapest to run."""
        finished = [trial for trial in self.trials.values() if trial.status == "finished"]
        return max(finished, key=lambda trial: (trial.latest.score, -trial.latest.gflops), default=None)
