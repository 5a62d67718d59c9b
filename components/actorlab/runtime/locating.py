"""From what a user calls a model to its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from actorlab.core.errors import UserError
from actorlab.models.action.model import has_custom_code


@contextmanager
def located(model: str | Path, trust_code: bool = False) -> Iterator[Path]:
    """Yield a model's folder as it is, or a registered version's. `register` has checked a version's code."""
    if str(model).startswith("models:/"):
        from actorlab.runtime.mlflow.registry import downloaded  # here, so that a folder needs no MLflow

        with downloaded(str(model)) as bundle:
            yield bundle
    else:
        require_trusted(Path(model), trust_code)
        yield Path(model)


def require_trusted(folder: Path, trust_code: bool) -> None:
    """A custom backbone is Python code, which runs when its model is built. This checks every folder a user names."""
    if not trust_code and has_custom_code(folder):
        raise UserError(f"{folder} has a custom backbone. To let its code run, pass --trust-code or trust_code=True.")
