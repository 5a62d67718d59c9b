"""Progress bars on standard error, and readable durations."""

import sys

from tqdm import tqdm


def progress_bar(description: str, total: int, unit: str, quiet: bool = False) -> tqdm:
    """Create a progress bar that shows the time left. It redraws rarely when standard error is not a terminal."""
    interval = 0.1 if sys.stderr.isatty() else 15
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        mininterval=interval,
        maxinterval=30,
        smoothing=0.05,
        miniters=0,
        disable=quiet,
    )


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which there are at least two, such as "90 minutes"."""
    unit, length = next((one for one in (("hours", 3600), ("minutes", 60)) if seconds >= 2 * one[1]), ("seconds", 1))
    return f"{max(2, round(seconds / length)):,} {unit}"
