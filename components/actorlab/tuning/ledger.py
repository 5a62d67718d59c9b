"""The record of a sweep's trials. It is saved at every change, and is all that a sweep needs to go on."""

from typing import Literal

from actorlab.core.places import Place, as_it_is_now, writing
from actorlab.core.section import Section
from actorlab.models.weights import read_card
from actorlab.tuning.settings import Point

LEDGER = "trials.json"


class Reading(Section):
    progress: int
    step: int
    score: float
    gflops: float


class Trial(Section):
    number: int
    point: Point
    status: Literal["running", "stopped", "finished", "failed"] = "running"  # a stopped one may yet go on
    readings: tuple[Reading, ...] = ()
    error: str | None = None

    @property
    def name(self) -> str:
        return f"trial-{self.number:02}"

    @property
    def is_settled(self) -> bool:
        """One that failed is tried again when the sweep is: the cause may have been mended."""
        return self.status in ("stopped", "finished")

    @property
    def latest(self) -> Reading:
        return self.readings[-1]

    @property
    def merit(self) -> float:
        """Scores after different steps do not compare, so a trial that went further counts as better."""
        return len(self.readings) + self.latest.score if self.is_settled else 0


class _File(Section):
    format_version: int = 1
    trials: tuple[Trial, ...]


class Ledger:
    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self.trials: dict[int, Trial] = {}
        if (folder / LEDGER).exists():
            with as_it_is_now(folder / LEDGER) as path:
                self.trials = {trial.number: trial for trial in read_card(_File, path).trials}

    def record(self, trial: Trial, **changes: object) -> Trial:
        self.trials[trial.number] = trial = trial.model_copy(update=changes)
        with writing(self.folder / LEDGER) as draft:
            draft.write_text(_File(trials=tuple(self.trials.values())).model_dump_json(indent=2), encoding="utf-8")
        return trial

    @property
    def winner(self) -> Trial | None:
        """The best of those that were trained to the end; of equals, the cheapest to run."""
        finished = [trial for trial in self.trials.values() if trial.status == "finished"]
        return max(finished, key=lambda trial: (trial.latest.score, -trial.latest.gflops), default=None)
