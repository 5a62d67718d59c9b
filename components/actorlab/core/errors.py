"""The errors that report a user's mistakes, and the checks that several layers use to raise them."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

MAX_ROWS_SHOWN = 25
EXIT_REJECTED = 3  # the exit code of a rejected promotion. A UserError exits with 2, and a crash with 1.
# Matches the password in a URL, or a signature or token in its query string.
SECRET_PATTERN = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s]+(?=@)|(?<=[?&])[\w-]*(?:signature|sig|token|secret|password)=[^&\s]+", re.I
)


class UserError(ValueError):
    """A mistake that the user can fix. The command line prints the message with no traceback and exits with 2."""


@dataclass(frozen=True)
class Problem:
    """One fault in a user's files. `row` counts from 0 in Parquet tables and from 1 in text files."""

    file: str
    row: int | None
    found: str
    cause: str
    fix: str


def raise_if_problems(problems: Iterable[Problem], heading: str) -> None:
    """Raise one `UserError` that lists the problems by cause, with their rows and fixes, if there are any."""
    groups: dict[tuple[str, str], list[Problem]] = defaultdict(list)
    for problem in problems:
        groups[problem.cause, problem.fix].append(problem)
    if not groups:
        return
    lines = [heading]
    for (cause, fix), cases in groups.items():
        lines.append(f"\n{cause} ({len(cases)}):")
        for case in cases[:MAX_ROWS_SHOWN]:
            row = "" if case.row is None else f", row {case.row}"
            lines.append(f"  {case.file}{row}: {case.found}")
        if len(cases) > MAX_ROWS_SHOWN:
            lines.append(f"  and {len(cases) - MAX_ROWS_SHOWN} more")
        lines.append(f"  Fix: {fix}")
    raise UserError("\n".join(lines))


def redact_secrets(text: str) -> str:
    """Replace the passwords, signatures and tokens in any URLs in `text` with `***`."""
    return SECRET_PATTERN.sub("***", text)


def check_format_version(found: object, known: int, what: object) -> None:
    """Raise a `UserError` if the stored data `what` has a format version that this release cannot read."""
    if found != known:
        raise UserError(f"{what} has format version {found}, but this actorlab reads {known}. Upgrade actorlab.")


def supported_options(function: Callable[..., Any], name: str, **options: Any) -> dict[str, Any]:
    """Return the command-line options that were given, as keyword arguments for `function`.

    Only some formats have each option. One that `function` has no parameter for raises a `UserError` that mentions
    `name`, so that it is never silently ignored.
    """
    given = {key: value for key, value in options.items() if value is not None and value is not False}
    if unsupported := given.keys() - inspect.signature(function).parameters.keys():
        raise UserError(
            f"{name} does not take {', '.join('--' + key.replace('_', '-') for key in sorted(unsupported))}."
        )
    return given
