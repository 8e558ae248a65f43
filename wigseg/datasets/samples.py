"""List the images in a directory, and match images with masks by name."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from wigseg.errors import WigsegError
from wigseg.io.decoders import IMAGE_SUFFIXES, RAW_SUFFIXES

# Unsupported formats. Such a file must cause an error, instead of being skipped.
UNREADABLE_SUFFIXES = {*RAW_SUFFIXES, ".jxl", ".exr", ".hdr", ".psd", ".tga"}
MASK_SUFFIX = "_mask"
# Masks that some copies of DUTS contain twice, and the suffix of the wrong file.
_WRONG_DUTS_MASK_SUFFIXES = {
    **dict.fromkeys(("ILSVRC2014_train_00023530", "n01532829_13482", "n04442312_17818"), ".png"),
    **dict.fromkeys(("ILSVRC2012_test_00036002", "sun_bcogaqperiljqupq"), ".jpg"),
}


class Sample(NamedTuple):
    name: str  # The image's path relative to its directory, without the extension.
    image: Path  # An input image or a prediction.
    mask: Path


class MatchResult(NamedTuple):
    samples: list[Sample]
    unmatched_images: list[Path]
    unmatched_masks: list[Path]
    duplicate_errors: list[str]


def list_files(directory: Path) -> list[Path]:
    """Every file below `directory`, sorted, except hidden files and operating system metadata."""

    def raise_listing_error(error: OSError) -> None:
        raise WigsegError(f"{error.filename}: cannot be listed: {error.strerror}")

    paths = []
    for parent, subdirectories, files in os.walk(directory, onerror=raise_listing_error, followlinks=True):
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".")
            and name not in ("__MACOSX", "@eaDir")
            and not Path(parent).resolve().is_relative_to(Path(parent, name).resolve())  # A symlink cycle.
        ]
        paths += [
            Path(parent, name)
            for name in files
            if not name.startswith(".") and name.lower() not in ("thumbs.db", "desktop.ini")
        ]
    return sorted(paths)


def filter_images(files: Sequence[Path]) -> list[Path]:
    """The image files in `files`. A raw file is dropped if a readable image has the same stem."""
    unreadable = [path for path in files if path.suffix.lower() in UNREADABLE_SUFFIXES]
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not unreadable:
        return images
    names = {path.with_suffix("") for path in images}
    return sorted(images + [path for path in unreadable if path.with_suffix("") not in names])


def list_images(directory: Path) -> list[Path]:
    return filter_images(list_files(directory))


def get_sample_name(directory: Path, path: Path) -> str:
    # macOS stores accents decomposed, and other systems composed.
    return unicodedata.normalize("NFC", path.relative_to(directory).with_suffix("").as_posix())


def match_directories(image_directory: Path, mask_directory: Path) -> MatchResult:
    """Match `x.*` with the mask `x.*` or `x_mask.*`."""
    images: dict[str, list[Path]] = {}
    masks: dict[str, list[Path]] = {}
    for path in list_images(image_directory):
        images.setdefault(get_sample_name(image_directory, path), []).append(path)
    for path in list_images(mask_directory):
        name = get_sample_name(mask_directory, path)
        if name not in images and name.lower().endswith(MASK_SUFFIX):
            name = name[: -len(MASK_SUFFIX)]
        masks.setdefault(name, []).append(path)
    return MatchResult(
        [Sample(name, paths[0], masks[name][0]) for name, paths in images.items() if name in masks],
        [paths[0] for name, paths in images.items() if name not in masks],
        [paths[0] for name, paths in masks.items() if name not in images],
        [
            _format_duplicate_error(paths, wrong_suffixes)
            for files, wrong_suffixes in ((images, {}), (masks, _WRONG_DUTS_MASK_SUFFIXES))
            for paths in files.values()
            if len(paths) > 1
        ],
    )


def _format_duplicate_error(paths: Sequence[Path], wrong_suffixes: dict[str, str]) -> str:
    hint = "Keep one."
    if suffix := wrong_suffixes.get(paths[0].stem):
        hint = f"Some copies of DUTS have this duplicate. Remove {paths[0].stem}{suffix}."
    return f"{' and '.join(map(str, paths))}: {len(paths)} files for one name. {hint}"


def raise_validation_errors(errors: Sequence[str], hint: str = "", max_count: int = 10) -> None:
    if not errors:
        return
    lines = [
        *errors[:max_count],
        *([f"… and {len(errors) - max_count} more"] if len(errors) > max_count else []),
        hint,
    ]
    raise WigsegError("\n".join(line for line in lines if line))
