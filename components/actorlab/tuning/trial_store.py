"""The record of a sweep's trials. It is saved at every change, and is all that a sweep needs to resume."""

from typing import Literal

from actorlab.core.artifacts import read_card
from actorlab.core.paths import StoragePath, fresh_copy, staged_write
from actorlab.core.section import Section
from actorlab.tuning.settings import SearchPoint

TRIALS_FILE = "trials.json"


class RungResult(Section):
    """A trial's validation score and inference cost at one rung."""

    progress: int  # out of FULL_PROGRESS
    step: int
    score: float
    gflops: float


class Trial(Section):
    """One point of the search space, with its results so far."""

    number: int
    point: SearchPoint
    status: Literal["running", "stopped", "finished", "failed"] = "running"  # a stopped trial may be promoted
    readings: tuple[RungResult, ...] = ()  # one for each rung reached
    error: str | None = None

    @property
    def name(self) -> str:
        """The name of the trial's folder and run."""
        return f"trial-{self.number:02}"

    @property
    def has_result(self) -> bool:
        """Whether it is stopped or finished. A failed trial runs again on resume, as the cause may have been fixed."""
        return self.status in ("stopped", "finished")

    @property
    def latest(self) -> RungResult:
        """The result at the highest rung reached."""
        return self.readings[-1]

    @property
    def objective(self) -> float:
        """The value that the search maximises. Scores at different rungs do not compare, so a higher rung wins."""
        return len(self.readings) + self.latest.score if self.has_result else 0


class _File(Section):
    format_version: int = 1
    trials: tuple[Trial, ...]


class TrialStore:
    """A sweep's trials by number, loaded from and saved to `trials.json` in its folder."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self.trials: dict[int, Trial] = {}
        if (folder / TRIALS_FILE).exists():
            with fresh_copy(folder / TRIALS_FILE) as path:
                self.trials = {trial.number: trial for trial in read_card(_File, path).trials}

    def record(self, trial: Trial, **changes: object) -> Trial:
        """Apply `changes` to a trial, save all trials, and return the updated one."""
        self.trials[trial.number] = trial = trial.model_copy(update=changes)
        with staged_write(self.folder / TRIALS_FILE) as draft:
            draft.write_text(_File(trials=tuple(self.trials.values())).model_dump_json(indent=2), encoding="utf-8")
        return trial

    @property
    def winner(self) -> Trial | None:
        """The finished trial with the best score. A tie goes to the one that is cheapest to run."""
        finished = [trial for trial in self.trials.values() if trial.status == "finished"]
        return max(finished, key=lambda trial: (trial.latest.score, -trial.latest.gflops), default=None)
