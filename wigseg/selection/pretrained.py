"""Loading and preprocessing for the pretrained networks of promptable segmentation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wigseg.checkpoints.hub import HubSource, resolve_model_directory
from wigseg.errors import WigsegError, is_out_of_memory
from wigseg.io.files import StrPath
from wigseg.selection.extra import require_select_extra

type ChannelStatistics = tuple[tuple[float, ...], tuple[float, ...]]  # Mean and standard deviation, 0 to 1.
IMAGENET_STATISTICS: ChannelStatistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP_STATISTICS: ChannelStatistics = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class NetworkRuntime:
    """The networks' device, compute dtype and weights directory."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    encoder_dir: StrPath | None = None

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def preprocess_image(
        self, rgb: np.ndarray, size: int, statistics: ChannelStatistics, mode: str = "bilinear"
    ) -> Tensor:
        """uint8 (H, W, 3) -> normalized (1, 3, size, size). The aspect ratio is not kept."""
        pixels = torch.from_numpy(np.require(rgb, requirements=["C", "W"])).permute(2, 0, 1)[None]
        resized = functional.interpolate(pixels, (size, size), mode=mode, antialias=True).to(self.device)
        mean, std = (torch.tensor(values, device=self.device).view(3, 1, 1) for values in statistics)
        return (resized / 255 - mean) / std

    @contextmanager
    def open_model_directory(self, source: HubSource) -> Iterator[Path]:
        """Yield the directory of `source`. An error while loading from it becomes a `WigsegError`."""
        require_select_extra()
        directory = resolve_model_directory(source, self.encoder_dir)
        try:
            with torch.random.fork_rng(devices=[]):  # Initialization must not advance the caller's generator.
                yield directory
        except Exception as error:  # A corrupt file can raise any type of exception.
            if is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0]
            raise WigsegError(
                f"{directory}: truncated, or not the files of {source.name} ({cause})"
            ) from error

    def load_transformers_model(self, class_name: str, directory: Path) -> Any:
        """Load a frozen transformers model. Raises if any weight is missing."""
        import transformers
        from transformers.utils import logging

        verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()  # It would warn of SAM's unused video weights.
        logging.disable_progress_bar()
        try:
            network, loading_info = getattr(transformers, class_name).from_pretrained(
                directory, use_safetensors=True, use_kernels=False, output_loading_info=True
            )
        finally:
            logging.set_verbosity(verbosity)
            if had_progress_bar:
                logging.enable_progress_bar()
        if loading_info["missing_keys"]:
            raise ValueError(f"{len(loading_info['missing_keys'])} weights are missing")
        return network.requires_grad_(False).to(self.device)
