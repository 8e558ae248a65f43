"""Exports a model as one ONNX file. `wigseg.runtime.onnx_file` describes its layout."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial

import onnx
import torch

from wigseg.checkpoints.formats import hash_weights
from wigseg.export.networks import trace_context_network, trace_detail_network, trace_matting_network
from wigseg.export.onnx_loops import insert_context_graphs, insert_crop_loops, insert_image_loop
from wigseg.export.reduced_precision import convert_to_float16, quantize_to_int8
from wigseg.export.traceable_inference import PlaceholderSegmentor, predict_mask
from wigseg.export.tracing import NetworkInput, canonicalize_names, trace_function
from wigseg.io.files import StrPath
from wigseg.io.provenance import Provenance
from wigseg.io.results import check_output_path, write_verbatim_result
from wigseg.models import Context, GraftingSegmentor
from wigseg.runtime import onnx_file
from wigseg.runtime.onnx_file import Manifest, encode_metadata, get_context_network_name
from wigseg.runtime.onnx_refiner import CPU_BATCH_PIXELS

CONVERTERS: dict[str, Callable[[onnx.ModelProto], onnx.ModelProto]] = {
    "float32": lambda model: model,
    "float16": convert_to_float16,
    "int8": quantize_to_int8,
}
EXAMPLE_IMAGE_SHAPE = (1, 150, 210, 3)


class TracedModel:
    """The graphs of a model in float32, from which a file of any precision can be assembled."""

    def __init__(self, model: GraftingSegmentor) -> None:
        self._model, self._contexts = model, {}
        examples: dict[int, Context] = {}
        for size in dict.fromkeys([model.view_size, model.test_cfg.global_size or model.view_size]):
            self._contexts[size], examples[size] = trace_context_network(model, size)
        trace_detail = partial(trace_detail_network, model, examples[model.view_size].features)
        self._details = {onnx_file.DETAIL_NETWORK: trace_detail(False)} if model.detail else {}
        if model.cnn:
            self._details[onnx_file.DETAIL_NETWORK_WITHOUT_CNN] = trace_detail(True)
        self._matting = trace_matting_network()
        image = NetworkInput(torch.zeros(EXAMPLE_IMAGE_SHAPE, dtype=torch.uint8), (1, 2))
        predict = partial(predict_mask, PlaceholderSegmentor(model, examples))
        self._pipeline = trace_function(torch.nn.Identity(), predict, {"image": image})
        canonicalize_names(self._pipeline.graph)

    def assemble_file(self, precision: str) -> bytes:
        contexts = {size: CONVERTERS[precision](deepcopy(x)) for size, x in self._contexts.items()}
        for network in contexts.values():
            canonicalize_names(network.graph)
        exported, settings = deepcopy(self._pipeline), self._model.test_cfg
        insert_context_graphs(exported.graph, {size: network.graph for size, network in contexts.items()})
        batch_size = max(CPU_BATCH_PIXELS // (settings.tile + 2 * settings.halo) ** 2, 1)
        detail_graphs = [network.graph for network in self._details.values()]
        insert_crop_loops(exported.graph, detail_graphs, settings.cnn_side, batch_size)

        shared_names = {tensor.name for tensor in exported.graph.initializer}
        networks = {get_context_network_name(size): network for size, network in contexts.items()}
        networks |= {name: deepcopy(x) for name, x in self._details.items()}
        networks[onnx_file.MATTING_NETWORK] = deepcopy(self._matting)
        serialized = {name: _serialize_network(network, shared_names) for name, network in networks.items()}
        insert_image_loop(exported)
        onnx.helper.set_model_props(exported, encode_metadata(self._build_manifest(precision), serialized))
        return exported.SerializeToString()

    def _build_manifest(self, precision: str) -> Manifest:
        model = self._model
        is_antialiased = any(
            attribute.name == "antialias" and attribute.i
            for node in self._contexts[model.view_size].graph.node
            for attribute in node.attribute
        )
        weights_hash = hash_weights(model.state_dict())
        settings = replace(model.test_cfg, precision="auto", scales=(1,))  # The graphs fix these two.
        return Manifest(
            precision, weights_hash, asdict(settings), model.view_size, model.coarse_gain, is_antialiased
        )


def _serialize_network(network: onnx.ModelProto, shared_names: set[str]) -> tuple[bytes, list[str]]:
    """Remove the initializers with `shared_names` from `network`. Return it, and the names that it had."""
    initializers, removed_names = network.graph.initializer, []
    for index in reversed(range(len(initializers))):
        if initializers[index].name in shared_names:
            removed_names.append(initializers.pop(index).name)
    return network.SerializeToString(), removed_names


def export_onnx(
    model: GraftingSegmentor, path: StrPath, precision: str = "float32", overwrite: bool = False
) -> None:
    """Write one file for the ONNX backend, whose input `photos` has a dynamic batch size, height and width.

    Args:
        precision: Of the context branch; a key of `CONVERTERS`.
        overwrite: Also replace an export of other weights, or in another precision.
    """
    kind = "onnx" if precision == "float32" else f"onnx-{precision}"
    provenance = Provenance(hash_weights(model.state_dict()), kind)
    check_output_path(path, provenance, overwrite)
    write_verbatim_result(path, TracedModel(model).assemble_file(precision), provenance, overwrite)
