"""The `import-weights` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from actorlab.cli.options import TrustCode
from actorlab.core.errors import UserError
from actorlab.data.reading.label_maps import read_label_map
from actorlab.models.action.converters import convert as importing
from actorlab.models.action.model import require_trusted
from actorlab.models.weights import fetch_weights


def import_weights(
    source: Annotated[str, typer.Argument(help="A file or URL, from LFB, PyTorchVideo, PySlowFast or AlphAction.")],
    labels: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="The label map of all its outputs.")],
    out: Annotated[Path, typer.Option(help="The folder to make.")],
    bank_model: Annotated[Path | None, typer.Option(help="For LFB's bank model: its baseline, imported first.")] = None,
    trust_code: TrustCode = False,
    frames: Annotated[int | None, typer.Option(min=1, help="Frames in its clips; for SlowFast, the fast ones.")] = None,
    stride: Annotated[int | None, typer.Option(min=1, help="The distance between them, in frames.")] = None,
    alpha: Annotated[int | None, typer.Option(min=1, help="SlowFast's fast frames for each slow one.")] = None,
    aligned: Annotated[bool | None, typer.Option(help="Whether its RoIAlign had the half-pixel correction.")] = None,
) -> Path:
    """Make a model that `evaluate model=FOLDER`, `predict` and `action.start_from` take, with no training.

    The last four options are needed only where neither the file nor the published models decide them.
    """
    if bank_model:
        require_trusted(bank_model, trust_code)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is already there. Choose a new folder.")
    classes = [name for _, name in sorted(read_label_map(labels).names.items())]
    options = {"frames": frames, "stride": stride, "alpha": alpha, "aligned": aligned}
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    card = importing.import_weights(fetch_weights(source, Path.cwd()), classes, out, bank_model, **given)
    backbone, clip = card.action.backbone, card.clip
    slow = f", with alpha {card.blueprint.alpha}" if backbone.kind == "slowfast" else ""
    print(f"Imported {backbone.kind}, {backbone.depth} layers deep, with {len(classes)} classes into {out}.")
    print(f"It reads {clip.frames} frames at a stride of {clip.stride}{slow}.")
    return out
