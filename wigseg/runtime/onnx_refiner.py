"""`Refiner` for the networks of an ONNX file. `wigseg.geometry` makes every decision for both.

Images are uint8 RGB (1, 3, H, W), and logits are float32 (1, 1, H, W).
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import batched, pairwise, product
from math import prod
from typing import NamedTuple

import cv2
import numpy as np

from wigseg.errors import WigsegError
from wigseg.geometry import tiles, zoom
from wigseg.geometry.pyramid import build_pyramid, clamp_logits
from wigseg.runtime.array_sampling import blend_into, resize_image, upsample_bilinear
from wigseg.runtime.onnx_file import (
    DETAIL_NETWORK,
    DETAIL_NETWORK_WITHOUT_CNN,
    Manifest,
    get_context_network_name,
)
from wigseg.settings import InferenceSettings

# onnxruntime keeps complete feature maps, so a pass with more pixels runs in overlapping blocks. The block
# size and the halo are multiples of the windows' period, so that each block has the full pass's windows.
BLOCK_SIZE, BLOCK_HALO = 1536, 256
MAX_CROP_PIXELS = (BLOCK_SIZE + 2 * BLOCK_HALO) ** 2
CPU_BATCH_PIXELS = 2**17  # In a batch of tiles, whose feature maps then fit the cache.

Network = Callable[..., list[np.ndarray]]  # From its inputs, in order, to its outputs.
# (image, prior of its size, crop origins (N, 2), crop size (2,)) -> refined logits (N, 1, *crop size)
_RefineCrops = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class ArrayContext(NamedTuple):
    """As `wigseg.models.Context`."""

    features: np.ndarray  # (1, C, h, w)
    logits: np.ndarray  # (1, 1, h', w')


class OnnxRefiner(NamedTuple):
    """Predicts masks. It keeps no state between calls."""

    networks: Mapping[str, Network]
    manifest: Manifest
    settings: InferenceSettings
    batch_pixels: int

    @property
    def is_coarse_only(self) -> bool:
        return DETAIL_NETWORK not in self.networks or self.settings.coarse_only

    @property
    def _has_cnn(self) -> bool:
        """With a CNN branch, the context's features are not read."""
        return DETAIL_NETWORK_WITHOUT_CNN in self.networks

    def predict_mask(
        self, image: np.ndarray, context: ArrayContext | None, prior: np.ndarray | None
    ) -> np.ndarray:
        """Return the foreground probability as uint8 (H, W). `prior` replaces the coarse mask."""
        logits = self._compute_logits(image, context, prior)[0, 0]
        if self.settings.flip:
            flipped_prior = None if prior is None else prior[..., ::-1]
            logits += self._compute_logits(image[..., ::-1], None, flipped_prior)[0, 0, :, ::-1]
        logits *= 0.25 if self.settings.flip else 0.5  # sigmoid(x) = (tanh(x / 2) + 1) / 2
        return cv2.convertScaleAbs(np.tanh(logits, out=logits), alpha=127.5, beta=127.5)

    def _compute_logits(
        self, image: np.ndarray, context: ArrayContext | None, prior: np.ndarray | None
    ) -> np.ndarray:
        if context is None and prior is not None and (self._has_cnn or self.is_coarse_only):
            context = ArrayContext(prior, prior)
        elif context is None:
            context = self.encode_context(image)
        if self.is_coarse_only:
            return upsample_bilinear(context.logits if prior is None else prior, image.shape[2:])
        logits = self.manifest.coarse_gain * context.logits if prior is None else prior
        for level, next_level in pairwise([*build_pyramid(image, self.settings, resize_image), None]):
            assert level is not None
            logits = clamp_logits(logits)
            if next_level is None or next_level.shape != level.shape:
                logits = self._refine_level(context, level, logits, is_last=next_level is None)
        return upsample_bilinear(logits, image.shape[2:]) if self.settings.resize else logits

    def encode_context(self, image: np.ndarray) -> ArrayContext:
        view_size = self.manifest.view_size
        if not self.settings.second_look:
            return self._run_context_network(image, view_size)
        context = self._encode_in_strips(image, self.settings.global_size or view_size)
        if not (rois := zoom.find_rois(context.logits[0, 0], image.shape[2:])):
            return context
        crops = (resize_image(roi.crop_tensor(image), [view_size] * 2) for roi in rois)
        outputs = [self._run_context_network(crop[..., ::-1], view_size) for crop in crops]
        features, logits = context
        if not self._has_cnn:
            features = _merge_roi_outputs(features, [x.features[..., ::-1] for x in outputs], rois)
        roi_logits = [clamp_logits(x.logits[..., ::-1]) for x in outputs]
        return ArrayContext(features, _merge_roi_outputs(clamp_logits(logits), roi_logits, rois))

    def _run_context_network(self, image: np.ndarray, size: int) -> ArrayContext:
        if (network := self.networks.get(get_context_network_name(size))) is None:
            raise WigsegError(f"global_size={size} is not a size that the ONNX file was exported with")
        # The network resizes its input too, but more slowly.
        return ArrayContext(
            *network(resize_image(image, [size] * 2) if self.manifest.is_antialiased else image)
        )

    def _encode_in_strips(self, image: np.ndarray, size: int) -> ArrayContext:
        if (plan := zoom.plan_strips(image.shape)) is None:
            return self._run_context_network(image, size)
        long_axis, short_axis, strip_count, strip_length = plan
        strips = np.split(image, strip_length * np.arange(1, strip_count + 1), long_axis)[:strip_count]
        outputs = self._run_context_network(np.concatenate(strips, short_axis), size)
        resized = (upsample_bilinear(x, plan.compute_divisible_size(x.shape)) for x in outputs)
        return ArrayContext(
            *(np.concatenate(np.split(x, strip_count, short_axis), long_axis) for x in resized)
        )

    def _refine_level(
        self, context: ArrayContext, image: np.ndarray, prior: np.ndarray, is_last: bool
    ) -> np.ndarray:
        """Upsample `prior` to the size of `image`, and refine it."""
        settings, size = self.settings, image.shape[2:]
        omits_cnn = self._has_cnn and settings.cnn_side is not None and max(size) > settings.cnn_side
        network = self.networks[DETAIL_NETWORK_WITHOUT_CNN if omits_cnn else DETAIL_NETWORK]
        refine, logits = partial(_refine_crops, network, context.features), upsample_bilinear(prior, size)
        origins = tiles.select_tiles(prior[0, 0], size, settings) if is_last and not settings.dense else None
        if origins is not None:
            self._refine_tiles(refine, image, logits, np.array(origins))
        elif is_last or settings.dense or not settings.second_look:
            _refine_box(refine, image, logits, np.zeros(2, int), np.array(size))
        elif corners := tiles.find_foreground_box(logits[0, 0] > -settings.sure):
            _refine_box(refine, image, logits, *corners)
        return logits

    def _refine_tiles(
        self, refine: _RefineCrops, image: np.ndarray, logits: np.ndarray, origins: np.ndarray
    ) -> None:
        """Refine `logits` in place, in the tiles at `origins` (N, 2)."""
        if not len(origins):
            return
        tile, halo, image_size = self.settings.tile, self.settings.halo, np.array(image.shape[2:])
        height, width = crop_size = image_size.clip(max=tile + 2 * halo)
        crop_origins = tiles.compute_crop_origins(origins, crop_size, image_size, halo)
        batches = batched(crop_origins, max(self.batch_pixels // int(height * width), 1), strict=False)
        refined = [crop for batch in batches for crop in refine(image, logits, np.array(batch), crop_size)]

        @cache
        def compute_weights(length: int, tile_offset: int) -> np.ndarray:
            return tiles.compute_halo_weights(np.arange(length) - tile_offset, tile, halo).astype(np.float32)

        # Blending comes last, since overlapping crops must read the unrefined logits.
        for crop, (y, x), (top, left) in zip(refined, origins, crop_origins, strict=True):
            weights = np.outer(compute_weights(height, y - top), compute_weights(width, x - left))
            blend_into(logits[0, :, top : top + height, left : left + width], crop, weights)


def _merge_roi_outputs(
    global_output: np.ndarray, roi_outputs: Sequence[np.ndarray], rois: Sequence[zoom.Roi]
) -> np.ndarray:
    size = zoom.compute_merged_size(global_output.shape[2:], roi_outputs[0].shape[2:], rois)
    merged = upsample_bilinear(global_output, size)
    for output, roi in zip(roi_outputs, rois, strict=True):
        target = roi.crop_tensor(merged)
        weights = zoom.compute_blend_weights(roi, *target.shape[2:])
        blend_into(target, upsample_bilinear(output, target.shape[2:]), weights)
    return merged


def _get_slices(starts: np.ndarray, ends: np.ndarray) -> tuple:
    """Return the index of a box in an array (B, C, H, W)."""
    return ..., *map(slice, starts, ends)


def _refine_crops(
    network: Network,
    features: np.ndarray,
    image: np.ndarray,
    prior: np.ndarray,
    origins: np.ndarray,
    crop_size: np.ndarray,
) -> np.ndarray:
    crops, priors = (
        np.concatenate([x[_get_slices(origin, origin + crop_size)] for origin in origins])
        for x in (image, prior)
    )
    boxes = tiles.normalize_boxes(np.hstack([origins, origins + crop_size]), np.array(image.shape[2:]))
    return network(crops, priors, boxes.astype(np.float32), features)[0]


def _refine_box(
    refine: _RefineCrops, image: np.ndarray, logits: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> None:
    """Refine `logits` in place, between the corners `starts` and `ends`."""
    if prod(ends - starts) <= MAX_CROP_PIXELS:
        logits[_get_slices(starts, ends)] = refine(image, logits, starts[None], ends - starts)
        return
    prior = logits.copy()
    for origin in np.array([*product(*map(range, starts, ends, [BLOCK_SIZE] * 2))]):
        block_ends = (origin + BLOCK_SIZE).clip(max=ends)
        crop_starts, crop_ends = (
            (origin - BLOCK_HALO).clip(min=starts),
            (block_ends + BLOCK_HALO).clip(max=ends),
        )
        refined = refine(image, prior, crop_starts[None], crop_ends - crop_starts)
        logits[_get_slices(origin, block_ends)] = refined[
            _get_slices(origin - crop_starts, block_ends - crop_starts)
        ]
