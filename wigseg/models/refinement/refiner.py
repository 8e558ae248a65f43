"""Inference in torch: the global pass, the zoom passes, and the detail branch's coarse-to-fine passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import batched, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wigseg.accelerate.devices import copy_to_host, is_accelerator
from wigseg.accelerate.folded import FoldedLayerCache
from wigseg.accelerate.forking import register_fork_handler
from wigseg.accelerate.precision import has_bfloat16
from wigseg.geometry.tiles import count_images_per_batch, select_tiles
from wigseg.geometry.zoom import Roi, find_foreground, find_foreground_rois
from wigseg.models.branch import scale_input_size
from wigseg.models.heads.context_head import Context, ContextWithoutCnn
from wigseg.models.refinement.batching import CropPlan, encode_images, run_crop_plans
from wigseg.models.refinement.crop_plans import plan_box, plan_tiles
from wigseg.models.refinement.protocol import Segmentor
from wigseg.models.refinement.pyramid import Level, refine_pyramids
from wigseg.models.refinement.tiling import refine_foreground_box, refine_tiles
from wigseg.models.refinement.zoom import encode_in_strips, encode_rois, merge_contexts, merge_roi_outputs
from wigseg.ops.sampling import upsample_bilinear


class ContextPass(NamedTuple):
    """The global pass, or the merged zoom passes on `rois`."""

    logits: Tensor  # (B, 1, h, w)
    input_size: int
    rois: Sequence[Roi] = ()


class DetailPass(NamedTuple):
    """One pass of the detail branch."""

    logits: Tensor  # (B, 1, H, W)
    context: Context
    images: Tensor  # RGB (B, 3, H, W), at the size of the pass.
    prior: Tensor  # Logits (B, 1, h, w).
    tile_origins: list[tuple[int, int]] | None  # (top, left) of each refined tile; None if not tiled.


class _Input(NamedTuple):
    images: Tensor  # RGB (B, 3, H, W)
    context: Context | None = None
    prior: Tensor | None = None  # Logits (B, 1, h, w)

    def flip_horizontally(self) -> _Input:
        return _Input(self.images.flip(3), None, None if self.prior is None else self.prior.flip(3))


class Refiner:
    """Predicts masks with a segmentor that is in eval mode.

    Threads can share it, and updated weights take effect at the next call.

    Args:
        on_pass: Called after each pass. It must copy the `logits` that it keeps, which change in place.
        settings: Overrides of the model's `test_cfg`. Each call can add more.
    """

    def __init__(
        self,
        model: Segmentor,
        on_pass: Callable[[ContextPass | DetailPass], None] = lambda _: None,
        **settings: Any,
    ) -> None:
        self.model, self._on_pass = model, on_pass
        self.settings = model.test_cfg.replace_settings(**settings)
        self._folded_layers = FoldedLayerCache()
        register_fork_handler()

    def replace_settings(self, **settings: Any) -> Refiner:
        refiner = copy(self)
        refiner.settings = self.settings.replace_settings(**settings)
        return refiner

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the computation."""
        precision, buffer = self.settings.precision, self.model.context.normalize.scale
        is_automatic = precision == "auto" and buffer.dtype == torch.float32 and has_bfloat16(buffer.device)
        return torch.bfloat16 if is_automatic or precision == "bfloat16" else buffer.dtype

    @property
    def _is_coarse_only(self) -> bool:
        return self.model.detail is None or self.settings.coarse_only

    def describe_settings(self) -> str:
        return self.settings.describe_mode(self._is_coarse_only, str(self.dtype).removeprefix("torch."))

    @contextmanager
    def enable_inference_mode(self, device: torch.device) -> Iterator[None]:
        """Disable gradients, reuse the folded layers, and compute in `dtype`."""
        autocast = torch.autocast(device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
        with torch.no_grad(), self._folded_layers.reuse_layers(self.model.modules()), autocast:
            yield

    def look(self, image: Tensor, **settings: Any) -> Context:
        """Encode uint8 RGB (H, W, 3) with the context branch. Later calls can reuse the result."""
        refiner = self.replace_settings(**settings)
        with refiner.enable_inference_mode(image.device):
            return refiner._encode_contexts([_to_batch(image)])[0]

    def __call__(
        self, image: Tensor, context: Context | None = None, prior: Tensor | None = None, **settings: Any
    ) -> Tensor:
        """uint8 RGB (H, W, 3) -> the foreground probability as uint8 (H, W).

        Args:
            context: The result of `look`. With it, the context branch does not run again.
            prior: Logits (h, w) that cover the image, and replace the coarse mask.
        """
        inputs = [_Input(_to_batch(image), context, None if prior is None else prior[None, None])]
        return self.replace_settings(**settings)._predict_masks(inputs)[0]

    def predict_batch(self, images: Sequence[Tensor], **settings: Any) -> list[Tensor]:
        """As `__call__` for each of `images`, of any sizes. On a GPU they share each pass's batches."""
        refiner, inputs = self.replace_settings(**settings), [_Input(_to_batch(image)) for image in images]
        batch_size = 1
        if inputs and is_accelerator(images[0].device) and self.model.can_mix_images:
            batch_size = count_images_per_batch(max(image.shape[:2].numel() for image in images))
        batches = batched(inputs, batch_size, strict=False)
        return [mask for batch in batches for mask in refiner._predict_masks(list(batch))]

    def compute_logits(
        self, images: Tensor, context: Context | None = None, prior: Tensor | None = None
    ) -> Tensor:
        """RGB (B, 3, H, W) -> logits (B, 1, H, W). Tiles and zoom passes apply only if B is 1."""
        return self._compute_logits([_Input(images, context, prior)])[0]

    def _predict_masks(self, inputs: list[_Input]) -> list[Tensor]:
        with self.enable_inference_mode(inputs[0].images.device):
            augmentations = self._predict_augmentations(inputs)
            logits = next(augmentations)
            for count, others in enumerate(augmentations, 2):
                for mean, other in zip(logits, others, strict=True):
                    mean.lerp_(other, 1 / count)
        return [x[0, 0].sigmoid_().mul_(255).round_().to(torch.uint8) for x in logits]

    def _predict_augmentations(self, inputs: list[_Input]) -> Iterator[list[Tensor]]:
        """Yield the logits for each of `scales`, and with `flip` also those for the flipped images."""
        for scale in self.settings.scales:
            refiner = self if scale == 1 else self._scale_context_input(scale)
            yield refiner._compute_logits([x if scale == 1 else x._replace(context=None) for x in inputs])
            if self.settings.flip:
                yield [x.flip(3) for x in refiner._compute_logits([x.flip_horizontally() for x in inputs])]

    def _scale_context_input(self, scale: float) -> Refiner:
        context, global_size = self.model.context, self.settings.global_size
        refiner = self.replace_settings(
            global_size=global_size and scale_input_size(context, global_size, scale)
        )
        refiner.model = copy(self.model)  # It shares the layers.
        refiner.model.view_size = scale_input_size(context, self.model.view_size, scale)
        return refiner

    def _compute_logits(self, inputs: list[_Input]) -> list[Tensor]:
        """Of several `inputs`, each has one image, and no context or prior."""
        images, (_, context, prior) = [x.images for x in inputs], inputs[0]
        if context is None and prior is not None and (self.model.cnn or self._is_coarse_only):
            context = Context(prior, prior)  # With a CNN branch, the context's features are not read.
        contexts = self._encode_contexts(images) if context is None else [context]
        gain = 1 if self._is_coarse_only else self.model.coarse_gain
        logits = [gain * x.logits for x in contexts] if prior is None else [prior]
        if self._is_coarse_only:
            return [upsample_bilinear(x, image.shape[2:]) for x, image in zip(logits, images, strict=True)]
        return refine_pyramids(images, logits, self.settings, partial(self._refine_levels, contexts))

    def _encode_contexts(self, images: list[Tensor]) -> list[Context]:
        model, global_size = self.model, self.settings.global_size
        has_zoom = self.settings.second_look and len(images[0]) == 1
        contexts = encode_in_strips(model, images, global_size) if has_zoom else encode_images(model, images)
        for context in contexts:
            self._on_pass(ContextPass(context.logits, (has_zoom and global_size) or model.view_size))
        if not has_zoom:
            return contexts
        image_rois = [
            find_foreground_rois(copy_to_host(find_foreground(context.logits[0, 0].float())), image.shape[2:])
            for context, image in zip(contexts, images, strict=True)
        ]
        crops = [roi.crop_tensor(x) for x, rois in zip(images, image_rois, strict=True) for roi in rois]
        outputs = iter(encode_rois(model, crops))
        for index, rois in enumerate(image_rois):
            if rois:
                merge = partial(merge_roi_outputs, rois=rois)
                contexts[index] = merge_contexts(model, contexts[index], [*islice(outputs, len(rois))], merge)
                self._on_pass(ContextPass(contexts[index].logits, model.view_size, rois))
        return contexts

    def _refine_levels(self, contexts: list[Context], levels: list[Level]) -> list[Tensor]:
        """Upsample each level's prior to the size of its images, and refine it."""
        passes, plans = {}, {}
        for index, (context, level) in enumerate(zip(contexts, levels, strict=True)):
            images, prior, next_images = level
            if next_images is not None and next_images.shape == images.shape:
                continue  # Two passes at one size make a small image's mask worse.
            if self.settings.cnn_side is not None and max(images.shape[2:]) > self.settings.cnn_side:
                context = ContextWithoutCnn(*context)
            origins = None
            # Only the last pass is tiled: the others are cheap, and no later tile would find what they miss.
            if self._can_skip_pixels(images) and next_images is None:
                origins = select_tiles(prior[0, 0].float(), images.shape[2:], self.settings, _stack_on_host)
            if is_accelerator(images.device) and self._can_skip_pixels(images) and origins != []:
                logits, plans[index] = prior, self._plan_crops(level, origins)
            else:
                logits = self._refine_level(context, level, origins)
            passes[index] = DetailPass(logits, context, images, prior, origins)
        refined = run_crop_plans(self.model, [passes[index].context for index in plans], [*plans.values()])
        passes |= {index: passes[index]._replace(logits=x) for index, x in zip(plans, refined, strict=True)}
        for record in passes.values():
            self._on_pass(record)
        return [passes[index].logits if index in passes else x.prior for index, x in enumerate(levels)]

    def _can_skip_pixels(self, images: Tensor) -> bool:
        return not self.settings.dense and len(images) == 1

    def _has_foreground_box(self, level: Level) -> bool:
        is_intermediate = level.next_images is not None
        return is_intermediate and self.settings.second_look and self._can_skip_pixels(level.images)

    def _plan_crops(self, level: Level, origins: list[tuple[int, int]] | None) -> CropPlan:
        (images, prior, _), settings = level, self.settings
        if origins is not None:
            return plan_tiles(images, prior, origins, settings.tile, settings.halo)
        return plan_box(images, prior, settings.sure if self._has_foreground_box(level) else None)

    def _refine_level(self, context: Context, level: Level, origins: list[tuple[int, int]] | None) -> Tensor:
        (images, prior, _), settings = level, self.settings
        refine = partial(self.model.refine_crops, context)
        if origins is not None:
            return refine_tiles(images, prior, refine, origins, settings.tile, settings.halo)
        if self._has_foreground_box(level):
            return refine_foreground_box(images, prior, refine, settings.sure)
        full_image_boxes = prior.new_tensor([0, 0, 1, 1]).expand(images.shape[0], 1, 4)
        return refine(images, upsample_bilinear(prior, images.shape[2:]), full_image_boxes)


def _stack_on_host(tensors: list[Tensor]) -> np.ndarray:
    return copy_to_host(torch.stack(tensors))


def _to_batch(image: Tensor) -> Tensor:
    return image[None].permute(0, 3, 1, 2)
