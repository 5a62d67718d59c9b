"""Progress bars, on standard error, and times as people say them."""

import sys

from tqdm import tqdm


def progress_bar(description: str, total: int, unit: str, quiet: bool = False) -> tqdm:
    """A bar with the time left, which redraws rarely when it is going to a log."""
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
    """In the largest unit of which there are at least two."""
    unit, length = next((one for one in (("hours", 3600), ("minutes", 60)) if seconds >= 2 * one[1]), ("seconds", 1))
    return f"{max(2, round(seconds / length)):,} {unit}"
