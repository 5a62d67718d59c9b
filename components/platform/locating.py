"""From what a user calls a model to its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from actorlab.components.action.saved import runs_own_code
from actorlab.components.errors import UserError


@contextmanager
def located(model: str | Path, trust_code: bool = False) -> Iterator[Path]:
    """A custom backbone is Python code. One from your registry is run; one in a folder only with `trust_code`."""
    if str(model).startswith("models:/"):
        from actorlab.components.platform.registry import downloaded  # here, so that a folder needs no MLflow

        with downloaded(str(model)) as bundle:
            yield bundle
    elif not trust_code and runs_own_code(Path(model)):
        raise UserError(f"{model} has a custom backbone. To let its code run, pass --trust-code or trust_code=True.")
    else:
        yield Path(model)
