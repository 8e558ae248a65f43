"""Synthetic scenes with exact masks, at any resolution.

A scene keeps the layout and the colors of a low-resolution image, so the context branch gets a real object
and makes realistic errors. Edges, textures and camera artifacts are synthesized at full resolution.
"""

import cv2
import numpy as np
from numpy.random import Generator

from wigseg.datasets.synthetic.noise import alpha_blend, blur_image, sample_log_uniform, sample_smooth_noise
from wigseg.datasets.synthetic.outlines import draw_lines, draw_outline, draw_patch, sample_polylines
from wigseg.datasets.synthetic.textures import TextureSampler
from wigseg.regions import compute_signed_distance


def _extrapolate_colors(image: np.ndarray, region: np.ndarray, zoom: float) -> np.ndarray:
    """The colors in the interior of `region`, extrapolated smoothly over the rest of `image`."""
    interior = (blur_image(region, 1.2 * zoom) * 10 - 9).clip(0, 1)
    weight = interior + 1e-3 * region + 1e-6
    weighted = cv2.merge([*(channel * weight for channel in cv2.split(image)), weight])
    *sums, total = cv2.split(
        blur_image(weighted, max(3 * zoom, 4.1)) + 0.02 * blur_image(weighted, 30 + 6 * zoom)
    )
    return alpha_blend(cv2.merge([channel / total for channel in sums]), image, interior)


def _synthesize_layer(
    colors: np.ndarray, textures: TextureSampler, keep_color_probability: float, rng: Generator
) -> np.ndarray:
    """One layer of the scene, (H, W, 3): `colors` with fine texture and markings, or another texture."""
    shape = colors.shape[:2]
    texture = textures.sample_texture(rng, shape)
    if rng.random() < keep_color_probability:
        grain = texture - blur_image(texture, sample_log_uniform(rng, 1.5, 16))
        surface = cv2.scaleAdd(grain, sample_log_uniform(rng, 0.08, 1), colors)
    elif rng.random() < 0.6:
        surface = blur_image(colors, 32) + np.float32(rng.uniform(0.4, 1)) * (
            texture - blur_image(texture, 32)
        )
    else:
        surface = texture
    if rng.random() < 0.35:  # Sharp edges that are not the object's.
        markings, count = np.zeros(shape, np.uint8), rng.integers(1, 4) + int(np.sqrt(colors.size) / 60)
        points = rng.random((count, 2)) * shape[::-1]
        if rng.random() < 0.6:
            for point in points:
                draw_patch(markings, rng, point, sample_log_uniform(rng, 6, 90), 255)
        else:
            lines = sample_polylines(
                rng, points, rng.uniform(0, 6.3, count), rng.uniform(60, 300, count), 0.03
            )
            draw_lines(markings, lines, 255, int(sample_log_uniform(rng, 1, 8)))
        surface = alpha_blend(
            surface, textures.sample_texture(rng, shape), markings * np.float32(rng.uniform(0.2, 1) / 255)
        )
    return surface


def _stretch_to_boundary(image: np.ndarray, distance: np.ndarray, radius: float) -> np.ndarray:
    """Stretch the side of `image` with positive `distance` over the `radius` pixels next to its boundary.

    A label is inexact, so those pixels may belong to either side. Rim lights and shadows beyond them remain.
    """
    smoothed_distance = blur_image(distance, radius / 2 + 0.5)
    displacement = radius - distance.clip(-6 * radius, 4 * radius) * np.where(distance > 0, 0.25, 1)
    displacement = displacement.astype(np.float32)
    rows, columns = np.indices(distance.shape, np.float32)
    x, y = (
        start
        + displacement
        * cv2.Sobel(smoothed_distance, cv2.CV_32F, *axis, scale=1 / 8, borderType=cv2.BORDER_REPLICATE)
        for start, axis in ((columns, (1, 0)), (rows, (0, 1)))
    )
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _recolor_layer(foreground: np.ndarray, background: np.ndarray, rng: Generator) -> np.ndarray:
    """The `foreground` darkened, brightened, matched to the `background`, or given a random color."""
    grain, variant = 0.5 * (foreground - blur_image(foreground, 6)), rng.integers(4)
    if variant == 0:
        return foreground * np.float32(rng.uniform(0.05, 0.5))
    if variant == 1:
        return foreground + np.float32(rng.uniform(0.3, 0.9)) * (255 - foreground)
    if variant == 2:
        return grain + blur_image(background, 16) + np.float32(rng.normal(0, 14))
    return grain + (rng.uniform(0, 255) + rng.normal(0, 30, 3)).astype(np.float32)


def _add_boundary_details(
    foreground: np.ndarray, background: np.ndarray, depth: np.ndarray, rng: Generator
) -> np.ndarray:
    """Trims, highlights and parts of other colors, whose edges may be stronger than the outline."""
    for _ in range(rng.integers(1, 4)):
        width_noise = sample_smooth_noise(rng, depth.shape, rng.uniform(60, 200))
        inner = sample_log_uniform(rng, 1.5, 24) * (1 + 0.6 * width_noise)
        outer = inner * rng.uniform(0.2, 0.8) if rng.random() < 0.4 else -100
        weight = (np.minimum(inner - depth, depth - outer) / sample_log_uniform(rng, 0.8, 5) + 0.5).clip(0, 1)
        if rng.random() < 0.6:  # Only along a section of the boundary.
            weight *= (
                sample_log_uniform(rng, 2, 60) * sample_smooth_noise(rng, depth.shape, 100) + 0.5
            ).clip(0, 1)
        foreground = alpha_blend(
            foreground, _recolor_layer(foreground, background, rng), weight.astype(np.float32)
        )
    return foreground


def _apply_gain(image: np.ndarray, gain: np.ndarray) -> np.ndarray:
    return image * cv2.merge([gain] * 3)


def _weaken_boundary(
    foreground: np.ndarray, background: np.ndarray, depth: np.ndarray, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate two effects that make a real boundary weaker than the edges next to it."""

    def sample_band_weight(distance: np.ndarray, max_width: float) -> np.ndarray:
        width = sample_log_uniform(rng, 3, max_width) * cv2.exp(
            0.5 * sample_smooth_noise(rng, depth.shape, 120)
        )
        return ((width - distance) / (1 + rng.uniform(0, 1) * width) + 0.5).clip(0, 1).astype(np.float32)

    if rng.random() < 0.15:  # A glossy surface reflects the background at grazing angles.
        reflection = blur_image(background, 3) * np.float32(rng.normal(1, 0.08))
        foreground = alpha_blend(
            foreground, reflection, np.float32(rng.uniform(0.6, 1)) * sample_band_weight(depth, 16)
        )
    if rng.random() < 0.1:  # A contact shadow darkens both sides.
        shadow_level = np.float32(rng.uniform(10, 50))
        foreground, background = (
            alpha_blend(
                layer,
                shadow_level * np.float32(rng.normal(1, 0.15)) + 0.1 * (layer - 128),
                sample_band_weight(sign * depth, max_width),
            )
            for layer, sign, max_width in ((foreground, 1, 24), (blur_image(background, 1), -1, 60))
        )
    return foreground, background


def _add_camera_artifacts(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Add a camera's sharpening, noise and compression. float32 -> uint8."""
    if rng.random() < 0.25:
        amount = rng.uniform(0.3, 1)
        image = cv2.addWeighted(image, 1 + amount, blur_image(image, rng.uniform(1, 2)), -amount, 0)
    if rng.random() < 0.7:
        grain = sample_smooth_noise(rng, image.shape[:2], rng.uniform(1, 2))
        image = cv2.scaleAdd(cv2.merge([grain] * 3), sample_log_uniform(rng, 0.5, 6), image)
    pixels = cv2.convertScaleAbs(np.maximum(image, 0))
    if rng.random() < 0.7:
        encoded = cv2.imencode(
            ".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 98))]
        )[1]
        pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
    return pixels


def synthesize_scene(
    image: np.ndarray,
    mask: np.ndarray,
    zoom: float,
    textures: TextureSampler,
    rng: Generator,
    keep_color_probability: float = 0.6,
    hair: float = 0.3,
    matte: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """A new uint8 image (H, W, 3) and its exact mask (H, W), from a sample that was upsampled by `zoom`.

    Args:
        keep_color_probability: The probability that each layer keeps its colors and only gains texture.
        hair: The probability that the object has hair or fur.
        matte: Return the true alpha, including the camera's blur, instead of the mask.
    """
    zoom = max(zoom, 1)
    alpha, hair_shading = draw_outline(mask, zoom, hair, rng, long_hair=matte or rng.random() < 0.5)
    colors, region = image.astype(np.float32), mask.astype(np.float32) / 255
    foreground, background = (
        _synthesize_layer(
            _extrapolate_colors(colors, layer_mask, zoom), textures, keep_color_probability, rng
        )
        for layer_mask in (region, 1 - region)
    )
    if hair_shading is None:
        depth = blur_image(compute_signed_distance(alpha > 0.5), 1.5)
        foreground = (
            _add_boundary_details(foreground, background, depth, rng) if rng.random() < 0.4 else foreground
        )
        foreground, background = _weaken_boundary(foreground, background, depth, rng)
    if rng.random() < 0.15:  # Low contrast at the edge.
        background = background + np.float32(rng.uniform(0.4, 0.85)) * blur_image(foreground - background, 24)
    if hair_shading is not None:
        foreground = cv2.scaleAdd(cv2.merge([hair_shading] * 3), rng.uniform(4, 22), foreground)
    if rng.random() < 0.45:  # Shading or backlighting at grazing angles.
        rim = (2 - 2 * blur_image(alpha, sample_log_uniform(rng, 1.5, 14))).clip(0, 1)
        foreground = _apply_gain(
            foreground,
            1 + rim * (np.float32(rng.normal(-0.1, 0.2)) + 0.2 * sample_smooth_noise(rng, rim.shape, 80)),
        )
    if rng.random() < 0.25:
        offset = np.hstack([np.eye(2), rng.normal(0, 7, (2, 1))])
        shadow = cv2.warpAffine(alpha, offset, alpha.shape[::-1], borderMode=cv2.BORDER_REPLICATE)
        background = _apply_gain(
            background,
            1 - np.float32(rng.uniform(0.2, 0.95)) * blur_image(shadow, sample_log_uniform(rng, 1.5, 14)),
        )
    # Hair is visible, and so learnable, only against a different color.
    if (matte or hair_shading is not None) and rng.random() < 0.5:
        background = blur_image(textures.sample_texture(rng, mask.shape), sample_log_uniform(rng, 0.7, 16))
        if matte and rng.random() < 0.2:  # Flat colors, as in a studio or an illustration.
            background = np.full_like(background, rng.uniform(0, 255, 3))
            foreground = (
                np.full_like(foreground, rng.uniform(0, 255, 3)) if rng.random() < 0.5 else foreground
            )
    elif rng.random() < 0.45:
        background = blur_image(background, sample_log_uniform(rng, 1, 8))
    is_out_of_focus = rng.random() < (0.2 if matte and hair_shading is None else 0.1)
    blur_sigma = (
        sample_log_uniform(rng, 1.5, 8 if matte else 4)
        if is_out_of_focus
        else sample_log_uniform(rng, 0.35, 2.2)
    )
    if matte and not is_out_of_focus:
        # The matting network gets a downsampled image.
        blur_sigma = min(blur_sigma, sample_log_uniform(rng, 0.35, 1))
    scene = _add_camera_artifacts(blur_image(alpha_blend(background, foreground, alpha), blur_sigma), rng)
    return scene, cv2.convertScaleAbs(blur_image(alpha, blur_sigma) if matte else alpha, alpha=255)


def recomposite_scene(
    image: np.ndarray, mask: np.ndarray, zoom: float, textures: TextureSampler, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """As `synthesize_scene`, but keep the real foreground and background, and only re-composite them."""
    zoom, colors = max(zoom, 1), image.astype(np.float32)
    distance = blur_image(compute_signed_distance(blur_image(mask, 0.5 * zoom) > 127), max(1.0, 0.5 * zoom))
    # A label lies outside the true edge more often than inside.
    foreground = _stretch_to_boundary(colors, distance, 1.8 * zoom)
    background = _stretch_to_boundary(colors, -distance, 1.1 * zoom)
    if zoom > 1.5:  # The fine grain that upsampling cannot produce.
        grains = (
            texture - blur_image(texture, zoom / 2)
            for texture in (textures.sample_texture(rng, mask.shape) for _ in range(2))
        )
        foreground, background = (
            cv2.scaleAdd(next(grains), sample_log_uniform(rng, 0.05, 0.8), x)
            for x in (foreground, background)
        )
    foreground, background = _weaken_boundary(foreground, background, distance, rng)
    alpha = (distance + 0.5).clip(0, 1)
    # As blurred as the image's other edges may be.
    blurred_alpha = blur_image(alpha, rng.uniform(0.3, 0.3 + 0.5 * zoom))
    scene = blur_image(alpha_blend(background, foreground, blurred_alpha), sample_log_uniform(rng, 0.35, 1.2))
    return _add_camera_artifacts(scene, rng), cv2.convertScaleAbs(alpha, alpha=255)


def generate_empty_scene(shape: tuple[int, int], textures: TextureSampler, rng: Generator) -> np.ndarray:
    """A background without an object, such as a wall or a sky: uint8 (H, W, 3)."""
    color = (
        (rng.uniform(0, 255) + rng.normal(0, sample_log_uniform(rng, 2, 60), 3))
        .clip(0, 255)
        .astype(np.float32)
    )
    if rng.random() < 0.15:
        return np.full((*shape, 3), color, np.uint8)
    illumination = 1 + np.float32(sample_log_uniform(rng, 0.005, 0.15)) * sample_smooth_noise(
        rng, shape, max(shape)
    )
    tile = textures.sample_texture(rng, (int(rng.integers(16, 100)),) * 2)
    tile -= blur_image(tile, sample_log_uniform(rng, 1, 8))
    grain = np.pad(tile, ((0, shape[0]), (0, shape[1]), (0, 0)), "symmetric")[: shape[0], : shape[1]]
    background = np.multiply.outer(illumination, color) + np.float32(sample_log_uniform(rng, 0.02, 1)) * grain
    return _add_camera_artifacts(blur_image(background, sample_log_uniform(rng, 0.35, 2.2)), rng)


def generate_layout(shape: tuple[int, int], rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """A saturated blob on a gray background, as a substitute for a real sample: (H, W, 3) and (H, W)."""
    center = rng.uniform(0.3, 0.7, 2) * shape
    y, x = (np.indices(shape) - center[:, None, None]) / (min(shape) * rng.uniform(0.15, 0.35, (2, 1, 1)))
    mask = (np.hypot(y, x) + 0.2 * sample_smooth_noise(rng, shape, min(shape) / 5) < 1).astype(np.float32)
    background = rng.uniform(70, 190) + 12 * sample_smooth_noise(rng, (*shape, 3), min(shape) / 2)
    object_color = rng.permutation([rng.uniform(180, 255), rng.uniform(0, 255), rng.uniform(0, 60)])
    image = alpha_blend(background, np.full_like(background, object_color), mask)
    return cv2.convertScaleAbs(image), cv2.convertScaleAbs(mask, alpha=255)
