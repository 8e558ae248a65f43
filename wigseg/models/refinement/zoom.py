"""The context branch's passes: a global pass on the full image, then a zoom pass on each object's ROI."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from wigseg.accelerate.devices import copy_to_device
from wigseg.geometry.pyramid import clamp_logits
from wigseg.geometry.zoom import Roi, Strips, compute_blend_factors, compute_merged_size, plan_strips
from wigseg.models.heads.context_head import Context
from wigseg.models.refinement.batching import encode_images
from wigseg.models.refinement.protocol import Segmentor
from wigseg.ops.sampling import resize_images, upsample_bilinear


def encode_in_strips(model: Segmentor, images: Sequence[Tensor], size: int | None) -> list[Context]:
    """As `encode_images`, but split a panorama into stacked strips, so that its objects stay visible."""
    plans = [plan_strips(image.shape) for image in images]
    inputs = [_stack_strips(x, plan) if plan else x for x, plan in zip(images, plans, strict=True)]
    return [
        Context(*(_unstack_strips(x, plan) for x in context)) if plan else context
        for context, plan in zip(encode_images(model, inputs, size), plans, strict=True)
    ]


def _stack_strips(image: Tensor, plan: Strips) -> Tensor:
    long_axis, short_axis, strip_count, strip_length = plan
    strips = image.narrow(long_axis, 0, strip_count * strip_length).split(strip_length, long_axis)
    return torch.cat(strips, short_axis)


def _unstack_strips(x: Tensor, plan: Strips) -> Tensor:
    x = upsample_bilinear(x, plan.compute_divisible_size(x.shape))
    return torch.cat(x.chunk(plan.strip_count, plan.short_axis), plan.long_axis)


def encode_rois(model: Segmentor, crops: Sequence[Tensor]) -> list[Context]:
    """Run a zoom pass on each RGB crop (1, 3, h, w). `merge_contexts` takes the outputs.

    Each crop is flipped, so that its errors differ from the global pass's even if it is the full image.
    """
    return encode_images(model, [resize_images(crop, [model.view_size] * 2).flip(3) for crop in crops])


def merge_contexts(
    model: Segmentor,
    global_context: Context,
    contexts: Sequence[Context],
    merge: Callable[[Tensor, list[Tensor]], Tensor],
) -> Context:
    """Flip the zoom passes' `contexts` back, and blend them into `global_context` with `merge`."""
    logits = merge(clamp_logits(global_context.logits), [clamp_logits(x.logits.flip(3)) for x in contexts])
    if model.cnn:  # The decoder then does not read the context's features.
        return Context(global_context.features, logits)
    return Context(merge(global_context.features, [x.features.flip(3) for x in contexts]), logits)


def merge_roi_outputs(global_output: Tensor, roi_outputs: Sequence[Tensor], rois: Sequence[Roi]) -> Tensor:
    """Return one tensor (1, C, h, w) for the full image, at a resolution that preserves `roi_outputs`."""
    size = compute_merged_size(global_output.shape[2:], roi_outputs[0].shape[2:], rois)
    dtype = torch.promote_types(global_output.dtype, torch.float32)
    merged = upsample_bilinear(global_output.to(dtype), size)
    for output, roi in zip(roi_outputs, rois, strict=True):
        target = roi.crop_tensor(merged)
        height, width = target.shape[2:]
        factors = compute_blend_factors(roi, height, width)
        weights = torch.outer(*(copy_to_device(x, merged.device, dtype) for x in factors))
        target.lerp_(upsample_bilinear(output.to(dtype), (height, width)), weights)
    return merged
