"""What PyTorch's exporter lacks, in ONNX's own operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

OPSET = 18


def allow_nobody(graph: ir.Graph, people: ir.Value) -> None:
    """Reshapes and reductions fail on empty tensors, so a blank person stands in for nobody, and is then cut off."""
    assert people.shape
    before, after, users = ir.tape.Tape(), ir.tape.Tape(), list(people.uses())
    zero, one = (before.op("Constant", [], {"value_ints": [number]}) for number in (0, 1))
    count = before.op("Shape", [people], {"end": 1})
    missing = before.op("Max", [before.op("Sub", [one, count]), zero])
    shape = before.op("Concat", [missing, before.op("Shape", [people], {"start": 1})], {"axis": 0})
    blank = before.op("CastLike", [before.op("ConstantOfShape", [shape]), people])
    somebody = before.op("Concat", [people, blank], {"axis": 0})
    for user, place in users:
        user.replace_input_with(place, somebody)
    for place, output in enumerate(graph.outputs):
        graph.outputs[place] = cut = after.op("Slice", [output, zero, count, zero])
        name, output.name = output.name, f"padded_{output.name}"
        cut.name, cut.type, cut.shape = name, output.type, output.shape
    for number, node in enumerate(before.nodes):
        node.outputs[0].name = f"stand_in_{number}"
    graph.insert_before(graph[0], before.nodes)
    graph.extend(after.nodes)


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK gives ties in their first order."""
    return op.TopK(self, op.Gather(op.Shape(self), [dim]), axis=dim, largest=descending)


def _adaptive_average(self: Any, output_size: Sequence[int]) -> Any:
    """The exporter's own needs a fixed size. Along each side, a matrix averages the places that fall in each cell."""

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
    """The exporter's own needs an axis of heads."""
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
