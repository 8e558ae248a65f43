"""Convert a sample's arrays to the model's input tensors."""

from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmengine.structures import PixelData
from mmseg.registry import TRANSFORMS
from mmseg.structures import SegDataSample

from wigseg.ops.sparse_planes import pack_planes


def _to_channels_first(images: Any) -> torch.Tensor:
    """(..., H, W, C) -> (..., C, H, W)."""
    return torch.from_numpy(np.ascontiguousarray(images)).movedim(-1, -3)


@TRANSFORMS.register_module()
class PackCrops(BaseTransform):
    """Pack the context input, the crops and their masks, for training."""

    def transform(self, sample: dict) -> dict:
        inputs = {"view": _to_channels_first(sample["view"])}
        targets = {"view_mask": _to_channels_first(sample["view_mask"][..., None])}
        if "whole" in sample:
            targets |= {"whole": _to_channels_first(sample["whole"]), "frame": torch.tensor(sample["frame"])}
        if crops := sample["crops"]:
            size = crops[0].mask.shape
            inputs["crops"] = _to_channels_first([crop.image for crop in crops])
            inputs["boxes"] = torch.tensor([crop.box for crop in crops], dtype=torch.float32)
            # NaN makes the model use its own coarse mask.
            inputs["priors"] = pack_planes([crop.prior for crop in crops], [np.nan], size)
            inputs["limits"] = pack_planes([crop.logit_bounds for crop in crops], [-np.inf, np.inf], size)
            targets["crop_masks"] = _to_channels_first([crop.mask[..., None] for crop in crops])
            targets["valid"] = _to_channels_first([crop.valid[..., None] for crop in crops])
        return {"inputs": inputs, "data_samples": targets}


@TRANSFORMS.register_module()
class PackPhoto(BaseTransform):
    """For validation and testing: the full image, and its uint8 mask."""

    def transform(self, sample: dict) -> dict:
        packed = SegDataSample(
            metainfo={key: sample[key] for key in ("set_name", "name", "img_path", "seg_map_path")}
        )
        packed.gt_saliency = PixelData(data=_to_channels_first(sample["mask"][..., None]))
        packed.set_metainfo({"alpha": sample.get("alpha")})
        return {"inputs": torch.from_numpy(np.ascontiguousarray(sample["img"])), "data_samples": packed}
