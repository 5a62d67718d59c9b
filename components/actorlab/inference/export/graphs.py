"""From a module to an ONNX file, and from that file to a session."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor, nn

from actorlab.core.errors import UserError
from actorlab.inference.export.operators import OPSET, TRANSLATIONS, allow_nobody

TOLERANCE = 1e-4
PEOPLE = "people"  # the name of the axis that may be empty

log = logging.getLogger(__name__)

Inputs = dict[str, Tensor]
Axes = Mapping[str, Mapping[int, str]]  # the names of each input's dynamic axes


def write_graph(module: nn.Module, example: Inputs, axes: Axes, outputs: list[str], path: Path) -> None:
    """`module` takes the inputs as one dict. Each output has a row for each person."""
    log.info("Exporting %s.", path.name)
    names = ({name: dict(axes.get(name, {})) for name in example},)
    free = ({name: dict.fromkeys(named, torch.export.Dim.DYNAMIC) for name, named in names[0].items()},)
    with _quietly(), torch.no_grad(), blaming(path):
        traced = torch.export.export(module.eval(), (example,), dynamic_shapes=free, strict=False)
        program = torch.onnx.export(
            traced,
            input_names=list(example),
            output_names=outputs,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            verbose=False,
        )
    assert program
    graph = program.model.graph
    for value, named in zip(graph.inputs, names[0].values(), strict=True):
        value.shape = _named(value, named)
    if crowded := [value for value in graph.inputs if value.shape and value.shape[0] == PEOPLE]:
        allow_nobody(graph, *crowded)
    for value in graph.outputs:
        value.shape = _named(value, {0: PEOPLE})
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path, external_data=False)


class Session:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        with blaming(path):
            self._path, self._session = path, onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        with blaming(self._path):
            return self._session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})

    def mismatch(self, inputs: Inputs, found: str) -> UserError:
        shapes = ", ".join(f"{name} of {tuple(tensor.shape)}" for name, tensor in inputs.items())
        return UserError(f"Cannot export {self._path.name}: given {shapes}, {found}.")


def noise(*shape: int) -> Tensor:
    """RGB pictures of blocks and grain. The features of plain noise are alike everywhere, which would hide faults."""
    generator, (*pictures, height, width) = torch.Generator().manual_seed(0), shape
    blocks = torch.randint(192, (*pictures, 7, 7, 3), generator=generator, dtype=torch.uint8)
    spread = blocks[..., torch.arange(height) * 7 // height, :, :][..., torch.arange(width) * 7 // width, :]
    return spread + torch.randint(64, spread.shape, generator=generator, dtype=torch.uint8)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """The model's code may be anyone's, and the tracer, the converter and the runtime share no class of error."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        lines = [f"Cannot export {path.name}. {type(cause).__name__}:", *str(cause).strip().splitlines()[:2]]
        steps = [step for step in traceback.extract_tb(cause.__traceback__) if step.name == "forward"]
        lines += [f"At {step.filename}, line {step.lineno}: {step.line}" for step in steps[-1:]]
        if "specialized it to be a constant" in str(cause):
            lines.append(
                "The model fixes a size that must stay free. In a backbone, write clips.shape[0] for len(clips)."
            )
        raise UserError("\n".join(filter(None, lines))) from error


def _named(value: ir.Value, names: Mapping[int, str]) -> ir.Shape:
    assert value.shape is not None
    return ir.Shape([names.get(axis, size) for axis, size in enumerate(value.shape)])


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and prints the whole graph when it fails."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
