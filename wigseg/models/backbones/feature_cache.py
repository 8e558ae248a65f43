"""A disk cache of a frozen encoder's features, keyed by the hash of the input."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from wigseg.accelerate.devices import is_accelerator
from wigseg.io.files import write_bytes

# Layer-normed features lose little in eight bits, and DUTS-TR then fits in memory.
STORAGE_DTYPE = torch.float8_e4m3fn
Encode = Callable[[Tensor], list[Tensor]]


def _cast_to_float16(stored: Tensor) -> Tensor:
    """float8 -> float16 by a bit shift, several times faster than `Tensor.to` on a CPU."""
    bits = stored.view(torch.int8).to(torch.int16)  # The sign fills the upper byte.
    return bits.bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16).mul_(256)


class FeatureCache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def _load_or_encode(self, image: Tensor, encode: Encode) -> list[Tensor]:
        """(3, S, S) -> float8 features (h, w, C)."""
        pixels = image.float().contiguous().numpy()
        path = self.directory / f"{hashlib.sha256(pixels.data).hexdigest()}.safetensors"
        if not path.exists():
            outputs = [features[0].permute(1, 2, 0).contiguous() for features in encode(image[None])]
            stored = {str(level): features.to(STORAGE_DTYPE) for level, features in enumerate(outputs)}
            write_bytes(path, safetensors.torch.save(stored))
        stored = safetensors.torch.load_file(path)
        return [stored[str(level)] for level in range(len(stored))]

    def get_features(self, images: Tensor, encode: Encode, dtype: torch.dtype) -> list[Tensor]:
        """Return `encode(images)` for `images` (B, 3, S, S), on a CPU computed only on a cache miss."""
        if is_accelerator(images.device):  # Encoding is faster than a copy to the host and a file.
            return [features.to(dtype) for features in encode(images)]
        per_image = [
            [_cast_to_float16(x).to(dtype) for x in self._load_or_encode(image, encode)] for image in images
        ]
        return [torch.stack(level).permute(0, 3, 1, 2) for level in zip(*per_image, strict=True)]
