"""The `crowd-cpu` recipe's ensemble beside off-the-shelf DETR, on one camera of PETS 2009.

`ratio` is our AP over DETR's on the test frames. It measures a fit to this camera, not generalisation.
"""

import json
import tempfile
from contextlib import chdir
from pathlib import Path

import av
import numpy as np

from benchmarks.harness import cpu_name, measure_command, proposal_figures, real_data

FRAMES = {"train": (1, 500), "val": (501, 600), "test": (601, 795)}
MAX_MINUTES = 60
DETR = ("detector.members={}", "propose.members={detr: {model: facebook/detr-resnet-50, short_side: 800}}")


def cut_video(source: Path, first: int, last: int, video: Path) -> Path:
    """Write these frames losslessly as a video of their own, and return its label file, renumbered from 1."""
    with av.open(source / "S2L1.avi") as whole, av.open(video, "w") as part:
        original = whole.streams.video[0]
        stream = part.add_stream(
            "ffv1", rate=original.average_rate, width=original.cctx.width, height=original.cctx.height
        )
        for number, frame in enumerate(whole.decode(original), 1):
            if first <= number <= last:
                frame.pts, frame.time_base = number - first, 1 / original.average_rate
                part.mux(stream.encode(frame))
        part.mux(stream.encode())
    rows = np.loadtxt(source / "gt.txt", delimiter=",")
    rows = rows[(rows[:, 0] >= first) & (rows[:, 0] <= last)]
    rows[:, 0] -= first - 1
    np.savetxt(video.with_suffix(".txt"), rows, "%.10g", ",")
    return video.with_suffix(".txt")


def import_pets(source: Path, scratch: Path) -> None:
    """Cut PETS 2009 into its splits, and import them into the current workspace."""
    for split, (first, last) in FRAMES.items():
        labels = cut_video(source, first, last, scratch / f"{split}.mkv")
        measure_command(
            "actorlab", "import", "mot", labels, "--videos", scratch, "--out", "data", "--split", split, "--interval", 0
        )


def main() -> None:
    source = real_data("pets2009")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as workspace, chdir(workspace):
        measure_command("actorlab", "init", ".", "--recipe", "crowd-cpu")
        import_pets(source, Path(scratch))
        measure_command("actorlab", "prepare")
        training = measure_command(
            "timeout", "--verbose", "--signal=INT", f"{MAX_MINUTES}m", "actorlab", "train-detector"
        )
        validation, ours = proposal_figures()["fusion"], proposal_figures("split=test")
        detr = proposal_figures("split=test", "propose.threshold=0.8", *DETR)["fusion"]
    figures = {
        name: {key: round(one[key], 4) for key in ("ap", "mmr", "ji")} for name, one in (ours | {"detr": detr}).items()
    }
    for name, one in figures.items():
        print(f"{name:12} AP {100 * one['ap']:.1f}  mMR {100 * one['mmr']:.1f}  JI {100 * one['ji']:.1f}")
    ratio, minutes = round(ours["fusion"]["ap"] / detr["ap"], 4), round(training.wall_seconds / 60, 1)
    context = {"val_ap": round(validation["ap"], 4), "training_minutes": minutes, "cpu": cpu_name()}
    print(json.dumps({"name": "detector", "ratio": ratio, **context, **figures}))


if __name__ == "__main__":
    main()
