"""Finding the model that a user names, with all that runs with it: its detector, its rules and its thresholds."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from actorlab.core.errors import UserError
from actorlab.inference.bundle import CLASSES_CARD, has_detector
from actorlab.models.action.card import MODEL_CARD_FILE
from actorlab.models.action.model import require_trusted
from actorlab.runtime.layout import find_workspace

log = logging.getLogger(__name__)


@contextmanager
def open_bundle(model: str | Path, trust_code: bool = False, overrides: Sequence[str] | None = None) -> Iterator[Path]:
    """Yield the folder to load for a model's folder or URI.

    A training's folder holds only the action model. Inside a workspace it stands for its registered version or, if
    there is none or `overrides` are given, for the version that `register` would make of it.
    """
    with open_model(model, trust_code) as folder, ExitStack() as scratch:
        is_bare = (
            (folder / MODEL_CARD_FILE).exists() and not (folder / CLASSES_CARD).exists() and not has_detector(folder)
        )
        # The second search is for a link that leads out of the workspace, such as models/ on a larger disk.
        root = is_bare and (find_workspace(folder) or _workspace_around_link(folder))
        if root:
            folder = _bundle_in_workspace(folder, root, overrides, scratch)
            require_trusted(folder, trust_code)  # the folder may have come with a workspace, and so with a registry
        elif is_bare:
            log.info("%s is in no workspace, so it has neither a detector nor fitted thresholds.", folder)
        yield folder


@contextmanager
def open_model(model: str | Path, trust_code: bool = False) -> Iterator[Path]:
    """Yield a model's folder as it is, or a registered version's. `register` has checked a version's code."""
    if str(model).startswith("models:/"):
        from actorlab.runtime.mlflow.registry import downloaded  # here, so that a folder needs no MLflow

        with downloaded(str(model)) as bundle:
            yield bundle
    else:
        require_trusted(Path(model), trust_code)
        yield Path(model)


def _workspace_around_link(folder: Path) -> Path | None:
    links = (path for path in (folder.absolute(), *folder.absolute().parents) if path.is_symlink())
    return next(filter(None, (find_workspace(link.parent) for link in links)), None)


def _bundle_in_workspace(model: Path, root: Path, overrides: Sequence[str] | None, scratch: ExitStack) -> Path:
    # Imported here, so that a folder outside a workspace needs no MLflow, DVC or Ray.
    from actorlab.runtime.mlflow.registry import BUNDLE, bundle_scratch, downloaded, version_of

    if not overrides and (uri := version_of(model, root)):
        log.info("%s is registered as %s, whose detector, rules and thresholds are used.", model, uri)
        return scratch.enter_context(downloaded(uri, root))

    from actorlab.pipeline.session import Session
    from actorlab.pipeline.stages import get_stage
    from actorlab.pipeline.stages.register import plan_version

    log.info("Giving %s the workspace's detector, and fitting its thresholds, as `register` would.", model)
    bundle = scratch.enter_context(bundle_scratch()) / BUNDLE
    try:
        _, write_bundle = plan_version(Session([*(overrides or ()), "split=val"], root), model)
        write_bundle(bundle)
    except (UserError, OSError) as error:  # such as a workspace that has no data yet, or is read-only
        if model.resolve() == (root / str(get_stage("train-action").output)).resolve():
            raise UserError(
                f"{model} is not registered, and cannot be given its workspace's detector and thresholds: {error}"
            ) from error
        log.warning("%s has neither the workspace's detector nor fitted thresholds: %s", model, error)
        return model
    return bundle
