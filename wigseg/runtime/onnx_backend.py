"""The backend that runs an exported file in onnxruntime. It imports no torch."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from wigseg.errors import WigsegError
from wigseg.io.files import StrPath
from wigseg.io.provenance import hash_values
from wigseg.rendering.learned_matting import MattingPrediction
from wigseg.runtime.array_sampling import to_batch
from wigseg.runtime.onnx_file import MATTING_NETWORK, OnnxFile
from wigseg.runtime.onnx_refiner import CPU_BATCH_PIXELS, MAX_CROP_PIXELS, ArrayContext, OnnxRefiner
from wigseg.runtime.onnx_sessions import OnnxNetwork, Provider, create_session_options, resolve_providers
from wigseg.settings import InferenceSettings


class OnnxBackend:
    """A `Backend`. `Predictor` describes the arguments."""

    uses_torch = prefers_batches = False

    def __init__(
        self, path: StrPath, device: object, providers: Sequence[Provider] | None, **settings: Any
    ) -> None:
        self._path, self._providers = path, resolve_providers(device, providers)
        file = OnnxFile(path)
        self._manifest = file.manifest
        self.settings = InferenceSettings().replace_settings(**file.manifest.settings)
        self.settings = self._resolve_settings(settings)
        self._networks = {
            name: OnnxNetwork(file.assemble_network(name), self._providers)
            for name in file.network_names
            if name != MATTING_NETWORK
        }
        self._matting_model = file.assemble_network(MATTING_NETWORK)
        self.device = next(iter(self._networks.values())).device

    @property
    def refiner(self) -> NoReturn:
        raise WigsegError(f"{self._path}: this needs a torch model, not an ONNX file. Use its checkpoint.")

    def count_threads(self) -> int:
        cpu_count = create_session_options().intra_op_num_threads or os.process_cpu_count() or 1
        return cpu_count if self.device.type == "cpu" else 1

    def describe_settings(self) -> str:
        return self.settings.describe_mode(self._build_refiner({}).is_coarse_only, self._manifest.precision)

    def hash_weights(self, salt: str) -> str:
        return hash_values(salt, self._manifest)

    def encode_context(self, pixels: np.ndarray, **settings: Any) -> ArrayContext:
        return self._build_refiner(settings).encode_context(to_batch(pixels))

    def predict_mask(
        self,
        pixels: np.ndarray,
        context: ArrayContext | None = None,
        prior_logits: np.ndarray | None = None,
        **settings: Any,
    ) -> np.ndarray:
        prior = None if prior_logits is None else prior_logits[None, None]
        return self._build_refiner(settings).predict_mask(to_batch(pixels), context, prior)

    def predict_masks(self, images: Sequence[np.ndarray], **settings: Any) -> list[np.ndarray]:
        return [self.predict_mask(pixels, **settings) for pixels in images]

    def run_matting_network(self, rgb: np.ndarray, foreground: np.ndarray) -> MattingPrediction:
        return MattingPrediction(*self._matting_network(rgb, foreground))

    @cached_property
    def _matting_network(self) -> OnnxNetwork:
        """Loaded on first use, since most images do not need it."""
        return OnnxNetwork(self._matting_model, self._providers)

    def _resolve_settings(self, overrides: dict[str, Any]) -> InferenceSettings:
        settings, precision = self.settings.replace_settings(**overrides), self._manifest.precision
        if settings.precision not in ("auto", precision):
            raise WigsegError(
                f"{self._path}: was exported in {precision}, so it cannot run with "
                f"precision={settings.precision!r}. `wigseg export --precision` sets it."
            )
        if tuple(settings.scales) != (1,):
            raise WigsegError(f"{self._path}: its context input has a fixed size, so scales must be (1,)")
        return settings

    def _build_refiner(self, overrides: dict[str, Any]) -> OnnxRefiner:
        batch_pixels = CPU_BATCH_PIXELS if self.device.type == "cpu" else MAX_CROP_PIXELS
        return OnnxRefiner(self._networks, self._manifest, self._resolve_settings(overrides), batch_pixels)
