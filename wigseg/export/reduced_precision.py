"""float16 and int8 versions of a context network, which has most of a model's weights and operations.

The detail and matting networks stay in float32: they compare distances, and compute pixel coordinates.
"""

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.parser import parse_graph

MIN_QUANTIZED_SIZE = 4096  # Smaller weights save little, and include the first and last layers.
INT8_MAX = 127
# Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, which 8-bit weights would overflow.
MATMUL_WEIGHT_MAX = 63

# As `Int8Linear`, each token has its own scale, so that outlier tokens do not affect the others.
_MATMUL_TEMPLATE = """
matmul () => (output) {{
    {p}_last_axis = Constant <value_ints = [-1]> ()
    {p}_epsilon = Constant <value_float = 1e-12> ()
    {p}_step = Constant <value_float = {step}> ()
    {p}_zero_point = Constant <value = uint8 {{128}}> ()
    {p}_magnitudes = Abs ({p}_input)
    {p}_maxima = ReduceMax ({p}_magnitudes, {p}_last_axis)
    {p}_scales = Max ({p}_maxima, {p}_epsilon)
    {p}_normalized = Div ({p}_input, {p}_scales)
    {p}_quantized = QuantizeLinear ({p}_normalized, {p}_step, {p}_zero_point)
    {p}_integers = MatMulInteger ({p}_quantized, {p}_weight, {p}_zero_point)
    {p}_product = Cast <to = 1> ({p}_integers)
    {p}_scaled = Mul ({p}_product, {p}_weight_scales)
    output = Mul ({p}_scaled, {p}_scales)
}}
"""


def convert_to_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with float16 weights and operations, and with its input and output types unchanged."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = convert_float_to_float16(model, keep_io_types=True)
    OnnxModel.graph_topological_sort(converted.graph)  # The casts are appended at the end.
    return converted


def quantize_to_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store large weights as int8 with a scale for each output channel, and multiply matrices in int8.

    Convolutions compute in float32, since onnxruntime's integer convolution is slower than that.
    """
    graph, nodes = model.graph, []
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        tensor = weights.get(node.input[1]) if node.op_type in ("Conv", "MatMul") else None
        weight = None if tensor is None else numpy_helper.to_array(tensor)
        if (
            weight is None
            or weight.size < MIN_QUANTIZED_SIZE
            or (node.op_type == "MatMul" and weight.ndim != 2)
        ):
            nodes.append(node)
            continue
        prefix = f"int8_{index}"
        if node.op_type == "Conv":
            quantized, scales = _quantize_weight(weight, tuple(range(1, weight.ndim)), INT8_MAX)
            # A runtime folds these two when it loads the model, unlike DequantizeLinear.
            nodes.append(onnx.helper.make_node("Cast", [f"{prefix}_weight"], [f"{prefix}_float"], to=1))
            factors = [f"{prefix}_float", f"{prefix}_weight_scales"]
            node.input[1] = f"{prefix}_dequantized"
            nodes += [onnx.helper.make_node("Mul", factors, [node.input[1]]), node]
        else:
            quantized, scales = _quantize_weight(weight, (0,), MATMUL_WEIGHT_MAX)
            scales = scales[0] / INT8_MAX
            nodes.append(onnx.helper.make_node("Identity", [node.input[0]], [f"{prefix}_input"]))
            nodes += parse_graph(_MATMUL_TEMPLATE.format(p=prefix, step=1 / INT8_MAX)).node
            nodes[-1].output[0] = node.output[0]
        weights[f"{prefix}_weight"] = numpy_helper.from_array(quantized, f"{prefix}_weight")
        weights[f"{prefix}_weight_scales"] = numpy_helper.from_array(scales, f"{prefix}_weight_scales")
    used_names = {name for node in nodes for name in node.input}
    initializers = [tensor for name, tensor in weights.items() if name in used_names]
    quantized_graph = onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers)
    return onnx.helper.make_model(
        quantized_graph, opset_imports=model.opset_import, ir_version=model.ir_version
    )


def _quantize_weight(
    weight: np.ndarray, axes: tuple[int, ...], maximum: int
) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(weight).max(axes, keepdims=True).clip(min=1e-12) / maximum
    return np.rint(weight / scales).astype(np.int8), scales
