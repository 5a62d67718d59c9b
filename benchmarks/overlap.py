"""Set prediction beside the plain head, and fusion beside its members, on generated crowds.

`ratio` is the mean, over three seeds, of how many overlapped people the set head recalls for each that the plain
head does, at the same precision, on the test videos.
"""

import json
import statistics
import tempfile
from contextlib import chdir
from pathlib import Path

import pandas as pd

from actorlab.evaluation.detections import DetectionMatches, DetectionMetrics
from actorlab.models.detection.proposals import Proposer
from actorlab.pipeline.session import Session
from benchmarks.crowds import generate_crowds
from benchmarks.harness import measure_command

PRECISION = 0.98
PLAIN = {"network": {"instances": 1, "refine": False, "set_nms": False}}


def overlapped_recall(matches: DetectionMatches) -> float:
    """Return the recall of people whose IoU with another is at least 0.5, at a precision of `PRECISION`."""
    curve = matches.curve()
    threshold = curve.score[curve.precision >= PRECISION].min() - 1e-12
    return DetectionMetrics(matches, threshold).details["by_occlusion"]["0.5 and over"]["recall"]


def measure(seed: int) -> dict[str, float]:
    """Train a plain head and two set heads with this seed, and score each and the fusion."""
    overrides = [f"detector.seed={seed}", f"detector.members={json.dumps({'plain': PLAIN, 'a': {}, 'b': {}})}"]
    measure_command("actorlab", "train-detector", *overrides)
    session = Session(overrides)
    proposer = Proposer(session.prepared(), session.proposal_sources, session.settings.propose)
    choices = {"plain": ["plain"], "set_a": ["a"], "set_b": ["b"], "fusion": ["a", "b"]}
    matches_by_name = {name: proposer.assess("test", members).matches for name, members in choices.items()}
    recalls = {f"{name}_recall": round(overlapped_recall(matches), 4) for name, matches in matches_by_name.items()}
    return recalls | {f"{name}_ap": round(matches.ap, 4) for name, matches in matches_by_name.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        measure_command("actorlab", "init", ".", "--recipe", "sample")
        generate_crowds(Path("data"), {"train": 20, "val": 2, "test": 6})
        seeds = [measure(seed) for seed in range(3)]
    print(pd.DataFrame(seeds).rename_axis("seed").to_string())
    ratio = statistics.mean((one["set_a_recall"] + one["set_b_recall"]) / 2 / one["plain_recall"] for one in seeds)
    print(json.dumps({"name": "overlap", "ratio": round(ratio, 2), "precision": PRECISION, "seeds": seeds}))


if __name__ == "__main__":
    main()
