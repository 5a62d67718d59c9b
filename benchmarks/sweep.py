"""The default sweep, which stops weak trials, beside the same grid trained to the end, on the generated sample.

`ratio` is the full grid's steps over ours. The sample's people are 24 pixels high, so its sizes are an eighth of the
default ones. The full grid's winner is trained again with other seeds, which shows how large noise is.
"""

import json
import statistics
import tempfile
from contextlib import chdir
from pathlib import Path

from actorlab.data.sample import generate_sample
from actorlab.tuning.settings import as_arguments
from actorlab.tuning.trial_store import TrialStore
from benchmarks.harness import cpu_name, measure_command

TRUE_BOXES = "detector.members={}", "propose.boxes=truth"
GRID = "sweep.space={clip.expand: [1.0, 1.5, 2.0, 2.5], clip.size: [14, 20, 24, 28]}"
SEEDS = "sweep={space: {seed: [1, 2, 3, 4]}, first_look: 1}"


def run_sweep(*overrides: str) -> tuple[TrialStore, float]:
    """Run `actorlab sweep`, and return its trials and its seconds."""
    cost = measure_command("actorlab", "sweep", *TRUE_BOXES, *overrides)
    return TrialStore(Path(cost.output.rpartition(": ")[2]).parents[1]), cost.wall_seconds


def total_steps(store: TrialStore) -> int:
    """Return the training steps of all trials together."""
    return sum(trial.latest.step for trial in store.trials.values())


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        measure_command("actorlab", "init", ".", "--recipe", "sample")
        generate_sample(Path("data"))
        measure_command("actorlab", "prepare")
        (ours, our_seconds), (full, full_seconds) = run_sweep(GRID), run_sweep(GRID, "sweep.first_look=1")
        assert ours.winner and full.winner
        again, _ = run_sweep(SEEDS, *as_arguments(full.winner.point))
        # With next to no training, all of a sweep's time is overhead: its start, the rungs, MLflow and the report.
        idle, idle_seconds = run_sweep(GRID, "train.steps=10")
    noise = statistics.stdev([full.winner.latest.score, *(trial.latest.score for trial in again.trials.values())])
    figures = {
        "ratio": round(total_steps(full) / total_steps(ours), 2),
        "time_ratio": round(full_seconds / our_seconds, 2),
        "ours": {"best": ours.winner.point, "map": round(ours.winner.latest.score, 4), "seconds": our_seconds},
        "full": {"best": full.winner.point, "map": round(full.winner.latest.score, 4), "seconds": full_seconds},
        "seed_deviation": round(noise, 4),
        "within_noise": full.winner.latest.score - ours.winner.latest.score <= 2 * noise,
        "overhead_seconds_per_trial": round(idle_seconds / len(idle.trials), 1),
    }
    print(json.dumps({"name": "sweep", **figures, "cpu": cpu_name()}))


if __name__ == "__main__":
    main()
