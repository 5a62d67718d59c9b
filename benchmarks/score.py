"""`actorlab score` against MMAction2's AVA evaluator, on files the size of AVA's validation set.

MMAction2 has no cap on a frame's rows, so `ava-uncapped` is the protocol that gives its answer.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import ava_files
from benchmarks.harness import MMACTION2, cpu_name, install_peer, measure_command

VIDEOS = 64
# The peer works in single precision.
TOLERANCE = 1e-4
PEER = """
import sys, numpy
sys.path.append(sys.argv[1])
numpy.NAN = numpy.nan
from mmaction.evaluation.functional.ava_utils import ava_eval
print(ava_eval(sys.argv[2], "mAP", sys.argv[3], sys.argv[4], None, verbose=False)["overall"])
"""


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        boxes = ava_files.people(VIDEOS, rng)
        true_rows = ava_files.labels(boxes, rng)
        truth = ava_files.write(true_rows, Path(scratch, "truth.csv"))
        pred = ava_files.write(ava_files.predictions(boxes, true_rows, rng), Path(scratch, "pred.csv"))
        labels = ava_files.write_label_map(Path(scratch, "labels.pbtxt"))
        command = ["actorlab", "score", "--truth", truth, "--pred", pred, "--labels", labels, "--json", "--protocol"]
        runs = []
        for _ in range(int(os.environ.get("REPEATS", 3))):  # the peer takes minutes each time
            ours, capped = measure_command(*command, "ava-uncapped"), measure_command(*command, "ava")
            peer = measure_command(
                sys.executable, "-c", PEER, install_peer("mmaction2", MMACTION2), pred, labels, truth
            )
            answers = json.loads(ours.output)["map"], float(peer.output.split()[-1])
            if abs(answers[0] - answers[1]) > TOLERANCE:
                sys.exit(f"The two evaluators disagree: {answers}.")
            runs.append({"ours": ours, "ours_capped": capped, "peer": peer})

    figures = {
        f"{who}_{cost}": statistics.median(getattr(run[who], cost) for run in runs)
        for who in runs[0]
        for cost in ("wall_seconds", "cpu_seconds", "peak_gb")
    }
    ratios = [round(run["peer"].cpu_seconds / run["ours"].cpu_seconds, 1) for run in runs]
    summary = {"name": "score", "ratio": statistics.median(ratios), "ratio_min": min(ratios), "ratio_max": max(ratios)}
    sizes = {"truth_rows": len(true_rows), "predictions": len(boxes) * ava_files.CLASSES}
    print(json.dumps(summary | figures | sizes | {"peer": "MMAction2 1.2.0", "cpu": cpu_name()}))


if __name__ == "__main__":
    main()
