"""Tracing a module to an ONNX file, running that file, and the operators that PyTorch's exporter lacks."""

import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxscript import ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from torch import Tensor, nn

from actorlab.core.errors import UserError

TOLERANCE = 1e-4
PEOPLE_AXIS = "people"  # the name of the axis that may be empty

GraphInputs = dict[str, Tensor]
Axes = Mapping[str, Mapping[int, str]]  # the names of each input's dynamic axes

OPSET = 18

log = logging.getLogger(__name__)


def write_graph(module: nn.Module, example: GraphInputs, axes: Axes, outputs: list[str], path: Path) -> None:
    """Export a module that takes its inputs as one dict. Each output must have a row for each person."""
    log.info("Exporting %s.", path.name)
    names = ({name: dict(axes.get(name, {})) for name in example},)
    free = ({name: dict.fromkeys(named, torch.export.Dim.DYNAMIC) for name, named in names[0].items()},)
    with _silence_exporter(), torch.no_grad(), _explain_failure(path):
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
    if per_person := [value for value in graph.inputs if value.shape and value.shape[0] == PEOPLE_AXIS]:
        _allow_zero_people(graph, *per_person)
    for value in graph.outputs:
        value.shape = _named(value, {0: PEOPLE_AXIS})
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path, external_data=False)


class OnnxSession:
    """An ONNX Runtime session on the CPU, for checking an exported graph."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        with _explain_failure(path):
            self._path, self._session = path, onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(self, inputs: GraphInputs) -> list[np.ndarray]:
        """Run the graph, and return its outputs in order."""
        with _explain_failure(self._path):
            return self._session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})

    def mismatch(self, inputs: GraphInputs, found: str) -> UserError:
        """Build the error for a graph that gave the wrong result on these inputs. `found` says what was wrong."""
        shapes = ", ".join(f"{name} of {tuple(tensor.shape)}" for name, tensor in inputs.items())
        return UserError(f"Cannot export {self._path.name}: given {shapes}, {found}.")


def noise_frames(*shape: int) -> Tensor:
    """Return uint8 RGB frames of shape (*shape, 3), made of random blocks with grain.

    The features of plain noise are alike everywhere, which would hide faults.
    """
    generator, (*pictures, height, width) = torch.Generator().manual_seed(0), shape
    blocks = torch.randint(192, (*pictures, 7, 7, 3), generator=generator, dtype=torch.uint8)
    spread = blocks[..., torch.arange(height) * 7 // height, :, :][..., torch.arange(width) * 7 // width, :]
    return spread + torch.randint(64, spread.shape, generator=generator, dtype=torch.uint8)


@contextmanager
def _explain_failure(path: Path) -> Iterator[None]:
    """Turn any exception into a `UserError` that gives its root cause and the line of the model.

    The model's code may be the user's, and the tracer, the converter and the runtime share no exception class.
    """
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
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings about its own internals, and the whole graph that it prints on failure."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _allow_zero_people(graph: ir.Graph, people: ir.Value) -> None:
    """Pad an empty input with one blank person, and slice that person off the outputs.

    Reshapes and reductions fail on empty tensors.
    """
    assert people.shape
    before, after, users = ir.tape.Tape(), ir.tape.Tape(), list(people.uses())
    zero, one = (before.op("Constant", [], {"value_ints": [number]}) for number in (0, 1))
    count = before.op("Shape", [people], {"end": 1})
    missing = before.op("Max", [before.op("Sub", [one, count]), zero])
    shape = before.op("Concat", [missing, before.op("Shape", [people], {"start": 1})], {"axis": 0})
    blank = before.op("CastLike", [before.op("ConstantOfShape", [shape]), people])
    padded = before.op("Concat", [people, blank], {"axis": 0})
    for user, place in users:
        user.replace_input_with(place, padded)
    for place, output in enumerate(graph.outputs):
        graph.outputs[place] = cut = after.op("Slice", [output, zero, count, zero])
        name, output.name = output.name, f"padded_{output.name}"
        cut.name, cut.type, cut.shape = name, output.type, output.shape
    for number, node in enumerate(before.nodes):
        node.outputs[0].name = f"stand_in_{number}"
    graph.insert_before(graph[0], before.nodes)
    graph.extend(after.nodes)


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """Translate a stable sort as TopK, which keeps ties in their original order."""
    return op.TopK(self, op.Gather(op.Shape(self), [dim]), axis=dim, largest=descending)


def _adaptive_average(self: Any, output_size: Sequence[int]) -> Any:
    """Translate adaptive average pooling for a dynamic size, as a product with an averaging matrix on each side."""

    def shares(axis: int, cells: int) -> Any:
        side = op.Gather(op.Shape(self), axis)
        starts = op.Unsqueeze(op.Mul(op.Range(0, cells, 1), side), [1])
        places = op.Mul(op.Range(0, side, 1), cells)
        inside = op.And(op.Greater(op.Add(places, cells), starts), op.Less(places, op.Add(starts, side)))
        weights = op.CastLike(inside, self)
        return op.Div(weights, op.ReduceSum(weights, [1]))

    return op.MatMul(op.MatMul(shares(-2, output_size[0]), self), op.Transpose(shares(-1, output_size[1])))


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Translate attention for inputs that may lack an axis of heads, which the exporter's own version needs."""
    options = dropout_p, is_causal, scale, enable_gqa
    if len(query.shape) == 4:
        return aten_scaled_dot_product_attention(query, key, value, attn_mask, *options)
    parts = [None if part is None else op.Unsqueeze(part, [-3]) for part in (query, key, value, attn_mask)]
    for part, source in zip(parts, (query, key, value, attn_mask), strict=True):
        if part is not None:
            part.shape, part.dtype = ir.Shape([*source.shape[:-2], 1, *source.shape[-2:]]), source.dtype
    return op.Squeeze(aten_scaled_dot_product_attention(*parts, *options), [-3])


TRANSLATIONS: dict[Callable, Callable] = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.sort.stable: _stable_sort,
    torch.ops.aten.adaptive_avg_pool2d.default: _adaptive_average,
    torch.ops.aten._adaptive_avg_pool2d.default: _adaptive_average,
}
