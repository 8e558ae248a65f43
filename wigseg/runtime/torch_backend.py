"""The backend that runs a checkpoint in torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from wigseg.accelerate.devices import copy_to_device, copy_to_host, is_accelerator, resolve_device
from wigseg.checkpoints.formats import hash_weights
from wigseg.io.files import StrPath
from wigseg.models import Context, Refiner
from wigseg.runtime.matting import run_matting_network
from wigseg.runtime.zoo import load_model


class TorchBackend:
    """A `Backend`. `Predictor` describes the arguments."""

    uses_torch = True
    run_matting_network = staticmethod(run_matting_network)

    def __init__(
        self, source: StrPath, device: str | torch.device | None, encoder_dir: StrPath | None, **settings: Any
    ) -> None:
        self.device = resolve_device(device)
        self.model = load_model(source, encoder_dir).to(self.device)
        self.refiner = Refiner(self.model, **settings)
        self.settings = self.refiner.settings

    @property
    def prefers_batches(self) -> bool:
        return is_accelerator(self.device)

    def count_threads(self) -> int:
        return 1 if is_accelerator(self.device) else torch.get_num_threads()

    def describe_settings(self) -> str:
        return self.refiner.describe_settings()

    def hash_weights(self, salt: str) -> str:
        return hash_weights(self.model.state_dict(), salt)

    def encode_context(self, pixels: np.ndarray, **settings: Any) -> Context:
        return self.refiner.look(self._to_tensor(pixels), **settings)

    def predict_mask(
        self,
        pixels: np.ndarray,
        context: Context | None = None,
        prior_logits: np.ndarray | None = None,
        **settings: Any,
    ) -> np.ndarray:
        prior = None if prior_logits is None else self._to_tensor(prior_logits)
        return copy_to_host(self.refiner(self._to_tensor(pixels), context, prior, **settings))

    def predict_masks(self, images: Sequence[Any], **settings: Any) -> list[Any]:
        tensors = [self._to_tensor(x) if isinstance(x, np.ndarray) else x.to(self.device) for x in images]
        masks = zip(self.refiner.predict_batch(tensors, **settings), images, strict=True)
        return [copy_to_host(mask) if isinstance(image, np.ndarray) else mask for mask, image in masks]

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return copy_to_device(np.require(array, requirements=["C", "W"]), self.device)
