"""The stages of dvc.yaml that leave a result, and the settings that decide each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    name: str
    output: str
    sections: tuple[str, ...]  # its own, and those of the stages before it

    def sections_for(self, trains_on_proposals: bool) -> tuple[str, ...]:
        """A training depends on the detectors only if it reads their boxes."""
        return (
            (*self.sections, "detector", "propose")
            if trains_on_proposals and "train" in self.sections
            else self.sections
        )


PREPARE = Stage("prepare", "prepared", ("data", "store"))
TRAIN_DETECTOR = Stage("train-detector", "models/detector", (*PREPARE.sections, "detector"))
PROPOSE = Stage("propose", "proposals", (*TRAIN_DETECTOR.sections, "propose", "split"))
BANK = Stage("bank", "bank", (*PREPARE.sections, "seed", "clip", "action", "train"))
TRAIN_ACTION = Stage("train-action", "models/action", BANK.sections)
EVALUATE = Stage("evaluate", "reports/val", (*PROPOSE.sections, *TRAIN_ACTION.sections, "rescore", "evaluate", "model"))
READ_LATER = PREPARE, TRAIN_DETECTOR, PROPOSE, BANK, TRAIN_ACTION  # by other flows
