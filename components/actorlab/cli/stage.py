"""The commands that run one stage, such as `actorlab train-action`."""

from collections.abc import Callable

from actorlab.cli.options import Overrides, TrustCode
from actorlab.pipeline.runner import run_stage
from actorlab.pipeline.session import Session
from actorlab.pipeline.stages import get_stage


def stage_command(name: str) -> Callable[..., None]:
    """Return the command for a stage. One that takes `model=FOLDER` also takes `--trust-code`."""

    def command(overrides: Overrides = None) -> None:
        run_stage(name, Session(overrides))

    def command_with_model(overrides: Overrides = None, trust_code: TrustCode = False) -> None:
        run_stage(name, Session(overrides, trust_code=trust_code))

    stage = get_stage(name)
    chosen: Callable[..., None] = command_with_model if "model" in stage.arguments else command
    chosen.__doc__ = stage.run.__doc__
    return chosen
