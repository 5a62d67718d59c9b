"""The stages of dvc.yaml that leave a result, and the settings that decide each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    name: str
    output: str
    sections: tuple[str, ...]  # its own, and those of the stages before it


PREPARE = Stage("prepare", "prepared", ("data", "store"))
TRAIN_DETECTOR = Stage("train-detector", "models/detector", (*PREPARE.sections, "detector"))
PROPOSE = Stage("propose", "proposals", (*TRAIN_DETECTOR.sections, "propose", "split"))
TRAIN_ACTION = Stage("train-action", "models/action", (*PREPARE.sections, "seed", "clip", "action", "train"))
EVALUATE = Stage("evaluate", "reports/val", (*PROPOSE.sections, *TRAIN_ACTION.sections, "evaluate", "model"))
