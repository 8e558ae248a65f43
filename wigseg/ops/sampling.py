"""Resizing and sampling. Everything is bilinear, at pixel centers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """(B, C, H, W) -> (B, C, *size), antialiased, in the same dtype. Training and prediction share it."""
    if images.is_cpu or images.is_floating_point():
        return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)
    return resize_images(images.float(), size).round().to(images.dtype)  # CUDA has no 8-bit kernel.


def upsample_bilinear(feature_maps: Tensor, size: Sequence[int]) -> Tensor:
    """(B, C, h, w) -> (B, C, *size)."""
    return F.interpolate(feature_maps, tuple(size), mode="bilinear")


def upsample_2x(feature_maps: Tensor, size: Sequence[int]) -> Tensor:
    """Upsample by exactly 2 and crop to `size`, so that a crop and the full image get the same values."""
    return (
        F.interpolate(feature_maps, scale_factor=2.0, mode="bilinear")
        .narrow(2, 0, size[0])
        .narrow(3, 0, size[1])
    )


def sample_boxes(feature_maps: Tensor, boxes: Tensor, size: Sequence[int], stride: int = 1) -> Tensor:
    """Sample full-image feature maps within the boxes of crops.

    Args:
        feature_maps: (B, C, h, w), each covering its full image.
        boxes: (B, n, 4): left, top, right and bottom of n crops, as fractions of the image. Beyond its
            border the image is reflected, as padded crops are.
        size: The crops' height and width in pixels.
        stride: The distance in pixels between samples.

    Returns:
        (B·n, C, ⌈height / stride⌉, ⌈width / stride⌉), in float32 or float64.
    """
    feature_maps = feature_maps.to(torch.promote_types(feature_maps.dtype, torch.float32))
    corners = boxes.to(feature_maps.dtype) * 2 - 1

    def compute_centers(axis: int, length: int) -> Tensor:
        # Rounded up with a strided convolution's formula, so that the exporter infers equal sizes.
        indices = torch.arange((length - 1) // stride + 1, device=feature_maps.device).to(feature_maps.dtype)
        start, end = corners[..., axis, None], corners[..., axis + 2, None]
        return start + (end - start) * ((indices + 0.5) * stride / length)  # (B, n, samples)

    x, y = torch.broadcast_tensors(
        compute_centers(0, size[1])[:, :, None, :], compute_centers(1, size[0])[:, :, :, None]
    )
    grid = torch.stack([x, y], dim=-1)  # (B, n, rows, columns, 2)
    samples = F.grid_sample(feature_maps, grid.flatten(1, 2), padding_mode="reflection", align_corners=False)
    return samples.unflatten(2, grid.shape[1:3]).transpose(1, 2).flatten(0, 1)
