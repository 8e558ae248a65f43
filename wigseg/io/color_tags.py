"""The precedence among the color tags of an image file."""

from typing import Any

import cv2
import numpy as np

from wigseg.io.bit_depth import convert_bit_depth
from wigseg.io.color import (
    ADOBE_RGB_PROFILE,
    SRGB_CHROMATICITIES,
    Cicp,
    build_cicp_profile,
    is_valid_profile,
    read_profile_cicp,
    tone_map_to_srgb,
)
from wigseg.io.icc import SRGB_CURVE, build_rgb_profile

SCREEN_GAMMA = 2.2


def _apply_png_calibration(colors: np.ndarray, info: dict[str, Any]) -> tuple[np.ndarray, bytes | None]:
    """`gAMA` and `cHRM`. Many programs write sRGB's approximate values there, which mean sRGB."""
    gamma, chromaticities = info.get("gamma"), SRGB_CHROMATICITIES
    curve: float | tuple[float, ...] = SRGB_CURVE
    if len(values := info.get("chromaticity", ())) == 8:
        tagged = np.roll(np.reshape(values, (4, 2)), -1, axis=0)  # PNG stores white first.
        if (
            np.abs(tagged - chromaticities).max() > 0.005
            and abs(np.linalg.det(tagged[:2] - tagged[2])) > 0.01
        ):
            chromaticities = tuple(map(tuple, tagged.clip(1e-4, 1)))
    if gamma and 0.05 < gamma < 20 and abs(gamma * SCREEN_GAMMA - 1) > 0.05:
        if colors.dtype == np.uint8:
            levels = np.linspace(0, 1, 256) ** (1 / (gamma * SCREEN_GAMMA))
            colors = convert_bit_depth(levels, np.uint8)[colors]
        else:  # 16-bit values are never changed.
            curve = 1 / gamma
    if (chromaticities, curve) == (SRGB_CHROMATICITIES, SRGB_CURVE):
        return colors, None
    return colors, build_rgb_profile("PNG gAMA and cHRM", chromaticities, curve)


def apply_color_tags(colors: np.ndarray, info: dict[str, Any]) -> tuple[np.ndarray, bytes | None]:
    """uint8 or uint16 (H, W, 1 or 3) -> SDR colors of that type, and their ICC profile or None for sRGB.

    Args:
        info: The tags, as in `ImageHandle.info`.
    """
    profile, cicp = info.get("icc_profile"), info.get("cicp", Cicp())
    if not profile or not is_valid_profile(profile, colors.shape[2]):  # CMYK and Lab are sRGB by now.
        profile = None
    elif not cicp.is_hdr:
        cicp = read_profile_cicp(profile)
    if info.get("is_limited_range"):
        scale = 256 ** (colors.itemsize - 1)
        levels = (np.arange(256 * scale) - 16 * scale) / (219 * scale)
        colors = convert_bit_depth(levels.clip(0, 1), colors.dtype)[colors]
    if cicp.is_hdr:
        rgb = colors if colors.shape[2] == 3 else cv2.cvtColor(colors, cv2.COLOR_GRAY2RGB)
        return tone_map_to_srgb(rgb, cicp, colors.dtype), None
    if profile:
        return colors, profile
    if cicp != Cicp():
        return colors, build_cicp_profile(cicp)
    if "srgb" in info:
        return colors, None
    if info.get("is_adobe_rgb"):
        return colors, ADOBE_RGB_PROFILE
    return _apply_png_calibration(colors, info)
