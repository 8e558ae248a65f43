"""From a function on tensors to a simplified ONNX model.

It uses torch's TorchScript exporter, which takes seconds where the default exporter takes minutes. That
exporter records a Python branch on a size for the example only.
"""

import hashlib
import io
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import onnx
import torch
from torch import Tensor, nn

from wigseg.errors import WigsegError
from wigseg.export.translations import TRANSLATIONS
from wigseg.ops.mode import plain_path
from wigseg.runtime.onnx_sessions import CPU_PROVIDER, create_session_options, onnxruntime

OPSET_VERSION = 20
PLACEHOLDER_DOMAIN = "wigseg"


class NetworkInput(NamedTuple):
    example: Tensor
    dynamic_axes: Sequence[int] = ()


class _FunctionModule(nn.Module):
    """Wraps a function that uses the weights of `module`, since the exporter requires a module."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def emit_placeholder(operator: str, examples: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
    """Trace a node in `PLACEHOLDER_DOMAIN`, whose outputs are float32 with the ranks of `examples`."""
    shapes = [[int(length) for length in example.shape] for example in examples]

    class Placeholder(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *values: Tensor) -> tuple[Tensor, ...]:
            return tuple(torch.zeros(shape) for shape in shapes)

        @staticmethod
        def symbolic(graph: Any, *values: Any) -> Any:
            outputs = graph.op(f"{PLACEHOLDER_DOMAIN}::{operator}", *values, outputs=len(shapes))
            for output in outputs if len(shapes) > 1 else [outputs]:
                output.setType(
                    torch.TensorType.get().with_dtype(torch.float32).with_sizes([None] * len(shapes[0]))
                )
            return outputs

    return Placeholder.apply(*inputs)


def trace_function(
    module: nn.Module, function: Callable[..., Any], inputs: dict[str, NetworkInput]
) -> onnx.ModelProto:
    """Return `function(*inputs)` as an ONNX model."""
    content = io.BytesIO()
    torch._C._jit_set_onnx_log_enabled(False)  # Or an error prints the entire graph.
    # The exporter enables that log again, since it tests this function without calling it.
    keep_log_disabled = mock.patch.object(torch._C, "_jit_is_onnx_log_enabled", None)
    for operator, translate in TRANSLATIONS.items():
        torch.onnx.register_custom_op_symbolic(operator, translate, OPSET_VERSION)
    try:
        with keep_log_disabled, plain_path(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _FunctionModule(module, function).eval(),
                tuple(x.example for x in inputs.values()),
                content,  # type: ignore[arg-type]
                input_names=list(inputs),
                dynamic_axes={name: list(x.dynamic_axes) for name, x in inputs.items()},
                opset_version=OPSET_VERSION,
                dynamo=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise WigsegError(f"The model cannot be exported to ONNX: {str(error).splitlines()[0]}") from error
    finally:
        for operator in TRANSLATIONS:
            torch.onnx.unregister_custom_op_symbolic(operator, OPSET_VERSION)
    model = onnx.load_from_string(content.getvalue())
    for output in model.graph.output:  # The inferred shapes can be the example's.
        output.type.tensor_type.ClearField("shape")
    return model


def simplify_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants now, so that each process does not. The basic level keeps standard operators."""
    options = create_session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = path = str(Path(directory, "model.onnx"))
        # `quantize_to_int8` takes MatMul nodes, which that fusion would replace with Gemm.
        onnxruntime.InferenceSession(
            model.SerializeToString(), options, [CPU_PROVIDER], disabled_optimizers=["MatMulAddFusion"]
        )
        simplified = onnx.load(path)
    del simplified.opset_import[:]  # onnxruntime adds all of its domains.
    simplified.opset_import.extend(model.opset_import)
    canonicalize_names(simplified.graph)
    return simplified


def canonicalize_names(graph: onnx.GraphProto) -> None:
    """Name initializers by content, so that graphs can share them, and other values by index."""
    names, initializers = {}, {}
    for tensor in graph.initializer:
        original_name = tensor.name
        tensor.ClearField("name")
        names[original_name] = tensor.name = f"w{hashlib.sha256(tensor.SerializeToString()).hexdigest()[:16]}"
        initializers[tensor.name] = tensor
    for index in reversed(range(len(graph.initializer))):
        if initializers.pop(graph.initializer[index].name, None) is None:
            del graph.initializer[index]
    for index, node in enumerate(graph.node):
        node.name, node.doc_string = f"n{index}", ""  # A stack trace has local paths.
        names |= {name: f"v{index}_{position}" for position, name in enumerate(node.output) if name}
        for edges in (node.input, node.output):
            edges[:] = [names.get(name, name) for name in edges]
    for output in graph.output:
        output.name = names.get(output.name, output.name)
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):  # Symbolic sizes hold in one graph only.
        for dimension in value.type.tensor_type.shape.dim:
            dimension.ClearField("dim_param")
