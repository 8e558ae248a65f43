"""Color management for images and video frames.

Every color tag becomes an ICC profile, with None for sRGB, and LittleCMS converts between profiles. SDR
pixels keep their values and their gamut. Only HDR pixels change: they are tone-mapped to sRGB.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from io import BytesIO
from typing import NamedTuple

import cv2
import numpy as np
import pyvips
from numpy.typing import DTypeLike
from PIL import Image, ImageCms

from wigseg.errors import WigsegError
from wigseg.io.icc import SRGB_CURVE, Chromaticities, build_rgb_profile, compute_rgb_to_xyz, find_tag
from wigseg.io.vips_arrays import copy_to_array

BT709, UNSPECIFIED, PQ, HLG = 1, 2, 16, 18  # Code points of ITU-T H.273.
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408.
HLG_PEAK_NITS = 1000
TONE_MAP_KNEE = 0.75  # Relative to reference white. Darker colors are reproduced exactly.

_D65, _ILLUMINANT_C = (0.3127, 0.329), (0.31, 0.316)
_P3 = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
_SMPTE_C = ((0.63, 0.34), (0.31, 0.595), (0.155, 0.07), _D65)
SRGB_CHROMATICITIES: Chromaticities = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06), _D65)
_PRIMARIES: dict[int, tuple[str, Chromaticities]] = {
    BT709: ("BT.709", SRGB_CHROMATICITIES),
    4: ("BT.470 M", ((0.67, 0.33), (0.21, 0.71), (0.14, 0.08), _ILLUMINANT_C)),
    5: ("BT.601 625", ((0.64, 0.33), (0.29, 0.6), (0.15, 0.06), _D65)),
    6: ("BT.601 525", _SMPTE_C),
    7: ("SMPTE 240M", _SMPTE_C),
    8: ("Generic film", ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049), _ILLUMINANT_C)),
    9: ("BT.2020", ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046), _D65)),
    11: ("DCI-P3", (*_P3, (0.314, 0.351))),
    12: ("Display P3", (*_P3, _D65)),
    22: ("EBU 3213", ((0.63, 0.34), (0.295, 0.605), (0.155, 0.077), _D65)),
}
# By transfer code point. The others, such as BT.709's camera curve, are displayed as sRGB.
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
_STRIP_PIXELS = 2**16  # The float32 temporaries of a strip fit in the CPU cache.

SRGB_PROFILE = build_rgb_profile("sRGB", SRGB_CHROMATICITIES, SRGB_CURVE)
ADOBE_RGB_PROFILE = build_rgb_profile(
    "Compatible with Adobe RGB (1998)", ((0.64, 0.33), (0.21, 0.71), (0.15, 0.06), _D65), 563 / 256
)


class Cicp(NamedTuple):
    """The H.273 code points of a video stream, an `nclx` box or a `cICP` chunk. Unknown ones mean sRGB."""

    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)


@lru_cache
def build_cicp_profile(cicp: Cicp) -> bytes | None:
    """The ICC profile of an image tagged `cicp`, or None for sRGB. HDR is sRGB after `tone_map_to_srgb`."""
    name, chromaticities = _PRIMARIES.get(cicp.primaries, _PRIMARIES[BT709])
    if cicp.transfer in _GAMMAS:
        gamma = _GAMMAS[cicp.transfer]
        return build_rgb_profile(f"{name}, gamma {gamma}", chromaticities, gamma)
    if cicp.is_hdr or chromaticities == SRGB_CHROMATICITIES:
        return None
    return build_rgb_profile(name, chromaticities, SRGB_CURVE)


def iterate_strips(shape: tuple[int, ...]) -> Iterator[slice]:
    """Row ranges that cover an image of `shape` (H, W, ...)."""
    row_count = max(_STRIP_PIXELS // shape[1], 1)
    return (slice(top, top + row_count) for top in range(0, shape[0], row_count))


@lru_cache
def _build_linearization_table(transfer: int, level_count: int) -> np.ndarray:
    """float32 (level_count,), by BT.2100. PQ gives display light over reference white, HLG scene light."""
    signal = np.linspace(0, 1, level_count)
    if transfer == PQ:
        power = signal ** (32 / 2523)
        light = (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
        return (light * 10_000 / REFERENCE_WHITE_NITS).astype(np.float32)
    upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, upper).astype(np.float32)


@lru_cache
def _build_srgb_encoding_table(dtype: np.dtype) -> np.ndarray:
    """(65536,), indexed by the square root of linear light, which keeps the precision of dark values."""
    light = np.linspace(0, 1, 65536) ** 2
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(signal * np.iinfo(dtype).max).astype(dtype)


def tone_map_to_srgb(rgb: np.ndarray, cicp: Cicp, dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Full-range PQ or HLG (H, W, 3), uint8 or uint16 -> sRGB (H, W, 3) of `dtype`, uint8 or uint16.

    Reference white becomes 240 of 255. The curve does not depend on the content, so a video does not flicker.
    FFmpeg's scaler and LittleCMS have no such curve: they map the peak to white, or clip.
    """
    to_xyz = compute_rgb_to_xyz(_PRIMARIES.get(cicp.primaries, _PRIMARIES[9])[1])
    to_srgb = np.linalg.solve(compute_rgb_to_xyz(SRGB_CHROMATICITIES), to_xyz)
    linearization = _build_linearization_table(cicp.transfer, np.iinfo(rgb.dtype).max + 1)
    encoding, result = _build_srgb_encoding_table(np.dtype(dtype)), np.empty(rgb.shape, dtype)
    for strip in iterate_strips(rgb.shape):
        source_light = cv2.LUT(rgb[strip], linearization)
        light = cv2.threshold(cv2.transform(source_light, to_srgb), 0, 0, cv2.THRESH_TOZERO)[1]
        gain: np.ndarray | float = 1.0
        if cicp.transfer == HLG:  # The OOTF, with a system gamma of 1.2.
            luminance = cv2.transform(source_light, np.array([[0.2627, 0.678, 0.0593]]))
            gain = (luminance + 1e-12) ** 0.2 * (HLG_PEAK_NITS / REFERENCE_WHITE_NITS)
        # A Möbius curve above the knee. One gain for all channels keeps the hue.
        red, green, blue = cv2.split(light)
        peak = np.maximum(cv2.max(cv2.max(red, green), blue) * gain, TONE_MAP_KNEE)
        gain = gain * (1 - (1 - TONE_MAP_KNEE) ** 2 / (peak + (1 - 2 * TONE_MAP_KNEE))) / peak
        root = cv2.sqrt(cv2.multiply(light, cv2.merge([gain] * 3)))
        result[strip] = cv2.LUT(cv2.addWeighted(root, 65535, root, 0, 0, dtype=cv2.CV_16U), encoding)
    return result


def is_gray_profile(profile: bytes | None) -> bool:
    return profile is not None and profile[16:20] == b"GRAY"


def _attach_profile(image: pyvips.Image, profile: bytes) -> pyvips.Image:
    image = image.copy()
    image.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
    return image


def _to_vips_image(samples: np.ndarray, profile: bytes) -> pyvips.Image:
    """uint8 or uint16 (H, W, 3), or uint16 (H, W, 1) with a gray profile."""
    interpretation = "srgb" if samples.dtype == np.uint8 else "grey16" if samples.shape[2] == 1 else "rgb16"
    return _attach_profile(pyvips.Image.new_from_array(samples, interpretation=interpretation), profile)


def _import_to_xyz(samples: np.ndarray, profile: bytes) -> pyvips.Image:
    return _to_vips_image(samples, profile).icc_import(embedded=True, pcs="xyz", intent="relative")


@lru_cache(maxsize=16)
def to_rgb_profile(profile: bytes | None) -> bytes | None:
    """For a gray profile, the RGB profile in which R = G = B means the same. Otherwise `profile`."""
    if profile is None or not is_gray_profile(profile):
        return profile
    ramp = np.linspace(0, 65535, 256).astype(np.uint16).reshape(1, -1, 1)
    luminance = copy_to_array(_import_to_xyz(ramp, profile))[0, :, 1]
    return build_rgb_profile(
        "RGB with a gray profile's curve", SRGB_CHROMATICITIES, luminance / luminance[-1]
    )


@lru_cache(maxsize=16)
def _build_transform(source: bytes, target: bytes) -> ImageCms.ImageCmsTransform | None:
    """None if the transform would change no color by more than one level, as between two sRGB profiles."""
    transform = ImageCms.buildTransform(
        BytesIO(source),
        BytesIO(target),
        "RGB",
        "RGB",
        ImageCms.Intent.RELATIVE_COLORIMETRIC,
        flags=ImageCms.Flags.NOCACHE,  # Threads share the transform.
    )
    lattice = (17 * np.indices((16, 16, 16), np.uint8)).reshape(3, 64, 64).transpose(1, 2, 0)
    converted = np.asarray(transform.apply(Image.fromarray(lattice)), np.int16)
    return transform if np.abs(converted - lattice).max() > 1 else None


def is_valid_profile(profile: bytes, channel_count: int) -> bool:
    """Whether `profile` can describe an image of 1 or 3 color channels. Viewers ignore one that cannot."""
    if profile[16:20] != b"RGB " and not (is_gray_profile(profile) and channel_count == 1):
        return False
    try:
        ImageCms.getOpenProfile(BytesIO(profile))
        _build_transform(to_rgb_profile(profile), SRGB_PROFILE)
    except ImageCms.PyCMSError, pyvips.Error:
        return False
    return True


def is_output_profile(profile: bytes | None) -> bool:
    """Whether colors can be converted to a valid `profile`. A scanner's profile may be input-only."""
    try:
        _build_transform(SRGB_PROFILE, to_rgb_profile(profile) or SRGB_PROFILE)
    except ImageCms.PyCMSError:
        return False
    return True


def read_profile_cicp(profile: bytes) -> Cicp:
    """The `cicp` tag of a valid profile, which is how ICC 4.4 marks PQ and HLG."""
    return Cicp(*(find_tag(profile, b"cicp") or b"")[8:10])


def convert_color_profile(rgb: np.ndarray, source: bytes | None, target: bytes | None = None) -> np.ndarray:
    """uint8 or uint16 (H, W, 3) from the ICC profile `source` to `target`. None means sRGB.

    Returns `rgb` itself if the profiles are equivalent.
    """
    if source == target:
        return rgb
    try:
        source, target = (to_rgb_profile(profile) or SRGB_PROFILE for profile in (source, target))
        if (transform := _build_transform(source, target)) is None:
            return rgb
        if rgb.dtype == np.uint16:  # Pillow's binding of LittleCMS has no 16-bit RGB.
            xyz = _attach_profile(_import_to_xyz(rgb, source), target)
            return copy_to_array(xyz.icc_export(pcs="xyz", intent="relative", depth=16))
    except (ImageCms.PyCMSError, pyvips.Error) as error:
        raise WigsegError(f"The ICC profile of the image or its background is invalid ({error})") from error
    result = np.empty(rgb.shape, np.uint8)
    for strip in iterate_strips(rgb.shape):
        result[strip] = np.asarray(transform.apply(Image.fromarray(rgb[strip])))
    return result


def convert_to_srgb8(rgb: np.ndarray, profile: bytes | None) -> np.ndarray | None:
    """uint8 or uint16 (H, W, 3) -> uint8 sRGB, or None if `profile` is equivalent to sRGB.

    For network input: several times as fast as `convert_color_profile`, and less exact at the gamut boundary.
    """
    profile = to_rgb_profile(profile)
    if profile is None or _build_transform(profile, SRGB_PROFILE) is None:
        return None
    return copy_to_array(_to_vips_image(rgb, profile).icc_transform("srgb", embedded=True, depth=8))


def convert_srgb_color(color: Sequence[int], profile: bytes | None, dtype: np.dtype) -> np.ndarray:
    """An sRGB (R, G, B) from 0 to 255, such as a CSS color, as (3,) of `dtype` in `profile`."""
    pixel = np.array([[color]], dtype) * (np.iinfo(dtype).max // 255)
    # White is the maximum in every profile. A 16-bit transform would miss it by a rounding error.
    return (pixel if min(color) == 255 else convert_color_profile(pixel, None, profile))[0, 0]


def convert_cmyk_to_srgb(image: Image.Image, profile: bytes | None) -> np.ndarray:
    """uint8 (H, W, 3)."""
    if not profile:
        return np.array(image.convert("RGB"))
    try:
        return np.array(
            ImageCms.profileToProfile(image, BytesIO(profile), BytesIO(SRGB_PROFILE), outputMode="RGB")
        )
    except ImageCms.PyCMSError as error:
        raise ValueError(f"its CMYK ICC profile is invalid ({error})") from error
