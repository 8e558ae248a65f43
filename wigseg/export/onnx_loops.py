"""Joins traced graphs into the graph from `photos` to `masks`. Its loops bound peak memory."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.compose import add_prefix_graph
from onnx.helper import make_node
from onnx.parser import parse_graph

from wigseg.export.tracing import PLACEHOLDER_DOMAIN

# ONNX's SequenceMap is equivalent, but onnxruntime cannot nest it.
_LOOP_TEMPLATE = """
loop () => ({output}) {{
    {prefix}_zero = Constant <value_int = 0> ()
    {prefix}_batch_size = Constant <value_int = {batch_size}> ()
    {prefix}_first_axis = Constant <value_ints = [0]> ()
    {prefix}_shape = Shape ({items})
    {prefix}_item_count = Gather ({prefix}_shape, {prefix}_zero)
    {prefix}_starts = Range ({prefix}_zero, {prefix}_item_count, {prefix}_batch_size)
    {prefix}_trip_count = Size ({prefix}_starts)
    {prefix}_empty = SequenceEmpty ()
    {prefix}_results = Loop ({prefix}_trip_count, , {prefix}_empty) <
        body = step (int64 {prefix}_iteration, bool {prefix}_condition_in, seq(float[]) {prefix}_results_in)
            => (bool {prefix}_condition_out, seq(float[]) {prefix}_results_out) {{
            {prefix}_index = Unsqueeze ({prefix}_iteration, {prefix}_first_axis)
            {prefix}_start = Mul ({prefix}_index, {prefix}_batch_size)
            {prefix}_end = Add ({prefix}_start, {prefix}_batch_size)
            {prefix}_condition_out = Identity ({prefix}_condition_in)
        }}
    >
    {output} = ConcatFromSequence <axis = 0> ({prefix}_results)
}}
"""


def _build_batch_loop(
    graph: GraphProto,
    batched_inputs: Sequence[str],
    shared_inputs: Sequence[str],
    output: str,
    batch_size: int,
) -> list[NodeProto]:
    """Return nodes that run `graph` on `batch_size` items at a time, and concatenate its outputs."""
    prefix = f"{output}_loop"
    text = _LOOP_TEMPLATE.format(prefix=prefix, output=output, items=batched_inputs[0], batch_size=batch_size)
    nodes = list(parse_graph(text).node)
    body = nodes[-2].attribute[0].g
    # Tracing removes unused inputs, which are the last ones.
    for source, target in zip([*batched_inputs, *shared_inputs], graph.input, strict=False):
        if source in batched_inputs:
            body.node.append(make_node("Slice", [source, f"{prefix}_start", f"{prefix}_end"], [target.name]))
        else:
            body.node.append(make_node("Identity", [source], [target.name]))
    body.node.extend(graph.node)
    body.node.append(
        make_node("SequenceInsert", [f"{prefix}_results_in", graph.output[0].name], [f"{prefix}_results_out"])
    )
    body.initializer.extend(graph.initializer)
    return nodes


def _expand_placeholder(
    placeholder: NodeProto, detail_graphs: Sequence[GraphProto], cnn_side: int | None, batch_size: int
) -> list[NodeProto]:
    (*batched_inputs, features, long_edge), (output,) = placeholder.input, placeholder.output

    def build_loop(graph: GraphProto, name: str) -> list[NodeProto]:
        return _build_batch_loop(
            add_prefix_graph(graph, f"{name}_"), batched_inputs, [features], name, batch_size
        )

    if len(detail_graphs) == 1 or cnn_side is None:
        return build_loop(detail_graphs[0], output)
    branches: dict[str, Any] = {}
    for name, graph in zip(("then_branch", "else_branch"), detail_graphs, strict=True):
        result = helper.make_tensor_value_info(f"{output}_{name}", TensorProto.FLOAT, None)
        branches[name] = helper.make_graph(build_loop(graph, result.name), name, [], [result])
    return [
        make_node("Constant", [], [f"{output}_cnn_side"], value_int=cnn_side),
        make_node("LessOrEqual", [long_edge, f"{output}_cnn_side"], [f"{output}_has_cnn"]),
        make_node("If", [f"{output}_has_cnn"], [output], **branches),
    ]


def _replace_placeholders(
    graph: GraphProto, operator: str, expand: Callable[[NodeProto], list[NodeProto]]
) -> None:
    nodes: list[NodeProto] = []
    for node in graph.node:
        nodes += expand(node) if (node.domain, node.op_type) == (PLACEHOLDER_DOMAIN, operator) else [node]
    del graph.node[:]
    graph.node.extend(nodes)


def _inline_graph(graph: GraphProto, placeholder: NodeProto) -> list[NodeProto]:
    """Return the nodes of `graph` with the inputs and outputs of `placeholder`. Weights keep their names."""
    names = {tensor.name: tensor.name for tensor in graph.initializer} | {"": ""}
    for values, outer_names in ((graph.input, placeholder.input), (graph.output, placeholder.output)):
        names.update(zip((value.name for value in values), outer_names, strict=True))
    nodes = deepcopy(list(graph.node))
    for node in nodes:
        node.name = f"{placeholder.name}_{node.name}"
        for edges in (node.input, node.output):
            edges[:] = [names.get(name, f"{placeholder.name}_{name}") for name in edges]
    return nodes


def insert_context_graphs(graph: GraphProto, context_graphs: dict[int, GraphProto]) -> None:
    """Replace the context passes' placeholders with the graph for their size, and add each weight once."""
    for size, context_graph in context_graphs.items():
        _replace_placeholders(graph, f"Context{size}", partial(_inline_graph, context_graph))
        missing_names = {name for node in graph.node for name in node.input} - {
            x.name for x in graph.initializer
        }
        graph.initializer.extend(x for x in context_graph.initializer if x.name in missing_names)


def insert_crop_loops(
    graph: GraphProto, detail_graphs: Sequence[GraphProto], cnn_side: int | None, batch_size: int
) -> None:
    """Replace each detail pass's placeholder with a loop that refines `batch_size` crops at a time.

    Args:
        detail_graphs: The detail branch. A second graph runs the passes whose long edge exceeds `cnn_side`.
    """
    _replace_placeholders(
        graph, "Refine", lambda node: _expand_placeholder(node, detail_graphs, cnn_side, batch_size)
    )


def insert_image_loop(model: ModelProto) -> None:
    """Convert a single-image `model` to one that maps the batch `photos` to `masks`."""
    axes = ["batch", "height", "width"]
    images = helper.make_tensor_value_info("photos", TensorProto.UINT8, [*axes, 3])
    masks = helper.make_tensor_value_info("masks", TensorProto.FLOAT, axes)
    nodes = _build_batch_loop(model.graph, [images.name], [], masks.name, 1)
    model.graph.CopyFrom(helper.make_graph(nodes, "wigseg", [images], [masks]))
    standard_opsets = [opset for opset in model.opset_import if opset.domain != PLACEHOLDER_DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(standard_opsets)
