"""How a user's mistake is reported."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

ROWS_SHOWN = 25
REJECTED = 3  # the exit code of a promotion that is turned down; a mistake's is 2, and a crash's 1
# The password in an address, or the signature or token in its query.
SECRET = re.compile(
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


def refuse_if_any(problems: Iterable[Problem], heading: str) -> None:
    """Raise one error that lists every kind of problem, with its rows and its fix."""
    kinds: dict[tuple[str, str], list[Problem]] = defaultdict(list)
    for problem in problems:
        kinds[problem.cause, problem.fix].append(problem)
    if not kinds:
        return
    lines = [heading]
    for (cause, fix), cases in kinds.items():
        lines.append(f"\n{cause} ({len(cases)}):")
        for case in cases[:ROWS_SHOWN]:
            row = "" if case.row is None else f", row {case.row}"
            lines.append(f"  {case.file}{row}: {case.found}")
        if len(cases) > ROWS_SHOWN:
            lines.append(f"  and {len(cases) - ROWS_SHOWN} more")
        lines.append(f"  Fix: {fix}")
    raise UserError("\n".join(lines))


def without_secrets(text: str) -> str:
    return SECRET.sub("***", text)


def require_format(found: object, known: int, what: object) -> None:
    """Refuse stored data in a format that this release cannot read."""
    if found != known:
        raise UserError(f"{what} has format version {found}, but this actorlab reads {known}. Upgrade actorlab.")
