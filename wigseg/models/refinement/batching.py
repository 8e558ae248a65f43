"""Runs the passes of several images in shared batches, for a GPU.

cuDNN plans each convolution anew for each input shape, so batches are padded to a few sizes.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wigseg.accelerate.devices import is_accelerator
from wigseg.geometry.tiles import GPU_BATCH_PIXELS
from wigseg.models.heads.context_head import Context, ContextList, ContextWithoutCnn
from wigseg.models.refinement.protocol import Segmentor
from wigseg.ops.sampling import resize_images

MIN_BATCH_PIXELS = 2**18  # A GPU takes as long for a smaller batch.


class CropPlan(NamedTuple):
    """The N crops that one pass refines in one image."""

    crops: Tensor  # RGB (N, 3, h, w)
    priors: Tensor  # Logits (N, 1, h, w)
    boxes: Tensor  # (N, 4), as `sample_boxes` takes them
    # The refined logits (N, 1, h, w) -> the image's logits (1, 1, H, W)
    paste_crops: Callable[[Tensor], Tensor]


def round_up_batch_size(count: int) -> int:
    """Return the first of 1, 2, 3, 4, 6, 8, 12, 16, 24, … that is at least `count`."""
    step = 1 << max((count - 1).bit_length() - 2, 0)
    return count + -count % step


def _pad_batch(x: Tensor, batch_size: int) -> Tensor:
    return x if len(x) == batch_size else F.pad(x, (0, 0) * (x.ndim - 1) + (0, batch_size - len(x)))


def encode_full_image(model: Segmentor, image: Tensor, size: int | None) -> Context:
    """Run the context branch on RGB (B, 3, H, W), resized to `size`² or to the model's `view_size`²."""
    # A subclass's `extract_feat` may take no size.
    return model.extract_feat(image, size) if size else model.extract_feat(image)


def encode_images(model: Segmentor, images: Sequence[Tensor], size: int | None = None) -> list[Context]:
    """As `encode_full_image` for each of `images` (1, 3, H, W), on a GPU in one batch."""
    if len(images) < 2 or not is_accelerator(images[0].device):
        return [encode_full_image(model, image, size) for image in images]
    batch = torch.cat([resize_images(image, [size or model.view_size] * 2) for image in images])
    features, logits = encode_full_image(model, _pad_batch(batch, round_up_batch_size(len(batch))), size)
    return [Context(features[index, None], logits[index, None]) for index in range(len(images))]


def run_crop_plans(model: Segmentor, contexts: Sequence[Context], plans: Sequence[CropPlan]) -> list[Tensor]:
    """Return each image's logits (1, 1, H, W). Crops of equal size share batches."""
    groups = defaultdict(list)
    for index, (context, plan) in enumerate(zip(contexts, plans, strict=True)):
        groups[plan.crops.shape[2:], isinstance(context, ContextWithoutCnn)].append(index)
    logits: dict[int, Tensor] = {}
    for indices in groups.values():
        refined = _refine_group(model, [contexts[i] for i in indices], [plans[i] for i in indices])
        logits |= {index: plans[index].paste_crops(x) for index, x in zip(indices, refined, strict=True)}
    return [logits[index] for index in range(len(plans))]


def _refine_group(model: Segmentor, contexts: list[Context], plans: list[CropPlan]) -> Sequence[Tensor]:
    crop_counts = [len(plan.crops) for plan in plans]
    inputs = [torch.cat(tensors) for tensors in zip(*(plan[:3] for plan in plans), strict=True)]
    crop_pixel_count = inputs[0].shape[2:].numel()
    max_batch_size = max(GPU_BATCH_PIXELS // crop_pixel_count, 1)
    image_indices, refined = np.repeat(range(len(plans)), crop_counts), []
    for start in range(0, len(image_indices), max_batch_size):
        count = min(len(image_indices) - start, max_batch_size)
        batch_size = min(
            round_up_batch_size(max(count, MIN_BATCH_PIXELS // crop_pixel_count)), max_batch_size
        )
        crops, priors, boxes = (_pad_batch(x[start : start + count], batch_size) for x in inputs)
        indices, counts = np.unique_counts(image_indices[start : start + count])
        counts[-1] += batch_size - count
        context = contexts[indices[0]]
        if len(indices) > 1 and not model.cnn:  # With a CNN branch, the context's features are not read.
            context = ContextList.from_contexts([contexts[index] for index in indices], counts.tolist())
        refined.append(model.refine_crops(context, crops, priors, boxes[None])[:count])
    return torch.cat(refined).split(crop_counts)
