"""Translations of torch's operators to ONNX, where the exporter has none or an unsuitable one."""

from collections.abc import Callable
from typing import Any

import onnx
import torch
from torch.onnx import symbolic_helper


def _create_constant(graph: Any, value: Any) -> Any:
    return graph.op("Constant", value_t=torch.tensor(value))


def _replace_length(graph: Any, x: Any, axis: int, lengths: Any) -> Any:
    """Return the shape of `x`, with `lengths` (n,) instead of the length of `axis`."""
    leading, trailing = graph.op("Shape", x, end_i=axis), graph.op("Shape", x, start_i=axis + 1)
    return graph.op("Concat", leading, lengths, trailing, axis_i=0)


def _translate_antialiased_resize(graph: Any, images: Any, size: Any, *unused: Any) -> Any:
    """As torch resizes uint8: width first, rounding after each axis, and no weight beyond the border."""
    height, width = graph.op("Split", size, num_outputs_i=2, outputs=2)
    channel_count, is_uint8 = images.type().varyingSizes()[1], images.type().dtype() == torch.uint8
    resized, absent = (
        graph.op("Cast", images, to_i=onnx.TensorProto.FLOAT),
        symbolic_helper._optional_input_placeholder_tensor(graph),
    )
    for rows in (graph.op("Shape", images, start_i=2, end_i=3), height):
        shape = graph.op("Concat", _create_constant(graph, [1, channel_count or 3]), rows, width, axis_i=0)
        options = {"mode_s": "linear", "antialias_i": 1, "exclude_outside_i": 1}
        resized = graph.op("Resize", resized, absent, absent, shape, **options)
        if is_uint8:
            resized = graph.op("Floor", graph.op("Add", resized, _create_constant(graph, 0.5)))
    return graph.op("Cast", resized, to_i=onnx.TensorProto.UINT8) if is_uint8 else resized


def _translate_matrix_transpose(graph: Any, x: Any) -> Any:
    rank = x.type().dim()
    return graph.op("Transpose", x, perm_i=[*range(rank - 2), rank - 1, rank - 2])


def _translate_unflatten(graph: Any, x: Any, dim: Any, sizes: Any) -> Any:
    """torch's translation loses the rank, after which the exporter assumes the example's shape."""
    axis = symbolic_helper._get_const(dim, "i", "dim") % x.type().dim()
    result = graph.op("Reshape", x, _replace_length(graph, x, axis, sizes))
    return result.setType(x.type().with_sizes([None] * graph.original_node.output().type().dim()))


def _translate_floor_divide(graph: Any, dividend: Any, divisor: Any) -> Any:
    """A third of the nodes of torch's translation. Such arithmetic on sizes is most of a graph."""
    if dividend.type().dtype() == divisor.type().dtype() == torch.int64:
        return graph.op("Div", graph.op("Sub", dividend, graph.op("Mod", dividend, divisor)), divisor)
    return graph.op("Floor", graph.op("Div", dividend, divisor))


def _translate_take_along_dim(graph: Any, x: Any, indices: Any, dim: Any) -> Any:
    """As GatherElements, with `indices` broadcast along the other axes."""
    axis, one = symbolic_helper._get_const(dim, "i", "dim") % x.type().dim(), _create_constant(graph, [1])
    indices = graph.op("Expand", indices, _replace_length(graph, x, axis, one))
    return graph.op("GatherElements", x, indices, axis_i=axis)


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "aten::_upsample_bilinear2d_aa": _translate_antialiased_resize,
    "aten::unflatten": _translate_unflatten,
    "aten::floor_divide": _translate_floor_divide,
    "aten::take_along_dim": _translate_take_along_dim,
    "aten::mT": _translate_matrix_transpose,
}
