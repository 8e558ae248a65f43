"""Images as torch tensors. This module does not import torch: a caller who has a tensor has done so."""

import sys
from typing import Any

import numpy as np

from wigseg.errors import WigsegError

CHANNEL_COUNTS = (1, 3, 4)


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _to_channels_last(image: Any) -> Any:
    if image.ndim not in (2, 3):
        raise WigsegError(
            f"A tensor must have the shape (C, H, W), (H, W, C) or (H, W), not {tuple(image.shape)}. "
            "predict_batch takes a batch (B, C, H, W)."
        )
    return (
        image.detach().permute(1, 2, 0)
        if image.ndim == 3 and len(image) in CHANNEL_COUNTS
        else image.detach()
    )


def tensor_to_array(image: Any) -> np.ndarray:
    """(C, H, W), (H, W, C) or (H, W) on any device -> (H, W, C) or (H, W)."""
    pixels = _to_channels_last(image).cpu()
    return (pixels.float() if pixels.is_floating_point() else pixels).numpy()


def tensor_to_rgb(image: Any) -> Any:
    """Return uint8 (H, W, 3) on the same device, as `read_image` gives it. None unless it is valid RGB."""
    pixels = _to_channels_last(image)
    if pixels.shape[2:] != (3,) or not pixels.numel():
        return None
    if pixels.dtype == sys.modules["torch"].uint8:
        return pixels.contiguous()
    if pixels.is_floating_point() and ((pixels >= 0) & (pixels <= 1)).all():
        return (pixels.float() * 65535).round_().div_(256).byte().contiguous()  # The high byte of 16 bits.
    return None


def match_source_type(mask: Any, source: object) -> Any:
    """Return `mask`, an array or a tensor, as a tensor on the device of `source` if that is a tensor."""
    device = getattr(source, "device", None)
    return sys.modules["torch"].as_tensor(mask, device=device) if is_tensor(source) else mask
