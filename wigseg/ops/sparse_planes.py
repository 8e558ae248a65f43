"""Per-crop planes that most crops lack, in a form that is cheap to send from a worker to a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from mmengine.structures import BaseDataElement
from torch import Tensor


class SparsePlanes(BaseDataElement):
    """The planes of one sample's n crops. mmengine's collate functions do not stack such elements."""

    planes: Tensor  # float16 (m, C, H, W), for the crops that have one
    is_present: Tensor  # bool (n,)
    fill_values: Tensor  # float16 (C,), for the other crops


def pack_planes(
    planes: Sequence[np.ndarray | None], fill_values: Sequence[float], size: Sequence[int]
) -> SparsePlanes:
    """Each of `planes` is None, or has len(`fill_values`) channels of `size`."""
    present = np.array([plane for plane in planes if plane is not None], np.float32)
    return SparsePlanes(
        planes=torch.from_numpy(present.reshape(-1, len(fill_values), *size)).half(),
        is_present=torch.tensor([plane is not None for plane in planes]),
        fill_values=torch.tensor(fill_values, dtype=torch.float16),
    )


def stack_planes(samples: Sequence[SparsePlanes]) -> Tensor:
    """Return float32 (B, n, C, H, W)."""
    fill = samples[0].fill_values[:, None, None].expand(1, *samples[0].planes.shape[1:])
    with torch.autocast(fill.device.type, enabled=False):  # bfloat16 autocast rejects float16 inputs.
        planes = torch.cat([fill, *(sample.planes for sample in samples)])
    is_present = torch.stack([sample.is_present for sample in samples])
    return planes[is_present.flatten().cumsum(0).view(is_present.shape) * is_present].float()
