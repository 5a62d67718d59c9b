"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

import actorlab
from actorlab.cli.options import MODEL_HELP, TrustCode
from actorlab.inference.export.card import EXPORT_CARD
from actorlab.inference.export.folder import export_bundle


def export(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    out: Annotated[Path, typer.Option(file_okay=False, help="A new or empty folder, or an earlier export.")],
    video_size: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="WIDTH HEIGHT", help="Fix the detectors to videos of this shape, as a Swin needs."),
    ] = None,
    trust_code: TrustCode = False,
) -> Path:
    """Write the detector and the action model as ONNX, check them against PyTorch, and describe them in export.json."""
    card = export_bundle(actorlab.load(model, trust_code).bundle, out, video_size)
    print(f"Wrote {EXPORT_CARD} and these graphs to {out}:")
    for graph in card.graphs:
        print(f"  {graph.file}, which differs from PyTorch by up to {graph.difference:.1e}")
    print("Not in the graphs:")
    for name, step in card.not_in_graphs.items():
        print(f"  {name}: {step}")
    return out
