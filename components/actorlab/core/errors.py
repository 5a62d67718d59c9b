"""How a user's mistake is reported."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

MAX_ROWS_SHOWN = 25
EXIT_REJECTED = 3  # the exit code of a promotion that is turned down; a mistake's is 2, and a crash's 1
# The password in an address, or the signature or token in its query.
SECRET_PATTERN = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s]+(?=@)|(?<=[?&])[\w-]*(?:signature|sig|token|secret|password)=[^&\s]+", re.I
)


class UserError(ValueError):
    """Something that the user can fix. The command line prints the message alone and exits with 2."""


@dataclass(frozen=True)
class Problem:
    """One fault in a user's files. `row` counts from 0 in Parquet tables and from 1 in text files."""

    file: str
    row: int | None
    found: str
    cause: str
    fix: str


def raise_if_problems(problems: Iterable[Problem], heading: str) -> None:
    """Raise one error that lists every kind of problem, with its rows and its fix."""
    kinds: dict[tuple[str, str], list[Problem]] = defaultdict(list)
    for problem in problems:
        kinds[problem.cause, problem.fix].append(problem)
    if not kinds:
        return
    lines = [heading]
    for (cause, fix), cases in kinds.items():
        lines.append(f"\n{cause} ({len(cases)}):")
        for case in cases[:MAX_ROWS_SHOWN]:
            row = "" if case.row is None else f", row {case.row}"
            lines.append(f"  {case.file}{row}: {case.found}")
        if len(cases) > MAX_ROWS_SHOWN:
            lines.append(f"  and {len(cases) - MAX_ROWS_SHOWN} more")
        lines.append(f"  Fix: {fix}")
    raise UserError("\n".join(lines))


def redact_secrets(text: str) -> str:
    return SECRET_PATTERN.sub("***", text)


def check_format_version(found: object, known: int, what: object) -> None:
    """Refuse stored data in a format that this release cannot read."""
    if found != known:
        raise UserError(f"{what} has format version {found}, but this actorlab reads {known}. Upgrade actorlab.")


# JOINED: Command-line options that only some formats have.


def supported_options(function: Callable[..., Any], name: str, **options: Any) -> dict[str, Any]:
    """Those that were given. A function's parameters say which it takes, and any other is refused, not ignored."""
    given = {key: value for key, value in options.items() if value is not None and value is not False}
    if unused := given.keys() - inspect.signature(function).parameters.keys():
        raise UserError(f"{name} does not take {', '.join('--' + key.replace('_', '-') for key in sorted(unused))}.")
    return given


# JOINED: Keeping users' names from running as formulas when a CSV file is opened in a spreadsheet.
