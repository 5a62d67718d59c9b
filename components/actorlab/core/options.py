"""Command-line options that only some formats have."""

import inspect
from collections.abc import Callable
from typing import Any

from actorlab.core.errors import UserError


def options_for(function: Callable[..., Any], name: str, **options: Any) -> dict[str, Any]:
    """Those that were given. A function's parameters say which it takes, and any other is refused, not ignored."""
    given = {key: value for key, value in options.items() if value is not None and value is not False}
    if unused := given.keys() - inspect.signature(function).parameters.keys():
        raise UserError(f"{name} does not take {', '.join('--' + key.replace('_', '-') for key in sorted(unused))}.")
    return given
