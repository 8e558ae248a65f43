"""The directory layouts of the public datasets, as downloaded."""

from pathlib import Path
from typing import NamedTuple

from wigseg.errors import WigsegError


class Layout(NamedTuple):
    images: str
    masks: str
    source: str
    aliases: tuple[str, ...] = ()  # Alternative names of the dataset's directory.


_PGNET = "the links in https://github.com/iCVTEAM/PGNet"
_HRSOD = "the links in https://github.com/yi94code/HRSOD"
_DUTS = "http://saliencydetection.net/duts/"
_DIS = "the links in https://github.com/xuebinqin/DIS"
LAYOUTS = {
    **{
        f"UHRSD-{split.replace('_', '-')}": Layout(f"UHRSD_{split}/image", f"UHRSD_{split}/mask", _PGNET)
        for split in ("TR", "TE", "TR_2K", "TE_2K")
    },
    **{
        f"HRSOD-{suffix}": Layout(f"HRSOD_release/HRSOD_{split}", f"HRSOD_release/HRSOD_{split}_mask", _HRSOD)
        for suffix, split in (("TR", "train"), ("TE", "test"))
    },
    **{name: Layout(f"{name}/{name}-Image", f"{name}/{name}-Mask", _DUTS) for name in ("DUTS-TR", "DUTS-TE")},
    **{
        f"DIS-{split}": Layout(f"DIS-{split}/im", f"DIS-{split}/gt", _DIS)
        for split in ("TR", "VD", "TE1", "TE2", "TE3", "TE4")
    },
    "ECSSD": Layout(
        "ECSSD/images", "ECSSD/ground_truth_mask", "https://www.cse.cuhk.edu.hk/leojia/projects/hsaliency/"
    ),
    "DAVIS-S": Layout("DAVIS-S/Imgs", "DAVIS-S/Mask", _HRSOD, ("DAVIS-SOD",)),
}
# Directory names in repackaged and custom datasets, in lower case.
IMAGE_DIRECTORY_NAMES = ("images", "image", "im", "imgs", "img", "photos")
MASK_DIRECTORY_NAMES = ("masks", "mask", "gt", "ground_truth_mask")


class DatasetDirectories(NamedTuple):
    images: Path
    masks: Path


def _list_subdirectories(directory: Path) -> list[Path]:
    if not directory.is_dir():
        return []
    return sorted(
        path for path in directory.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))
    )


def list_datasets_in(directory: Path) -> list[DatasetDirectories]:
    """The image and mask directories directly inside `directory`, under any of the known names."""
    by_name = {path.name.lower(): path for path in _list_subdirectories(directory)}
    names = [(images, masks) for images in IMAGE_DIRECTORY_NAMES for masks in MASK_DIRECTORY_NAMES]
    names += [
        (Path(layout.images).name.lower(), Path(layout.masks).name.lower()) for layout in LAYOUTS.values()
    ]
    return [
        DatasetDirectories(by_name[images], by_name[masks])
        for images, masks in dict.fromkeys(names)
        if images in by_name and masks in by_name
    ]


def list_datasets_recursively(directory: Path, depth: int = 3) -> list[DatasetDirectories]:
    """Every dataset in `directory`, or up to `depth` levels below it."""
    datasets = list_datasets_in(directory)
    other_directories = [
        path for path in _list_subdirectories(directory) if not any(path in dataset for dataset in datasets)
    ]
    return datasets + [
        dataset
        for path in other_directories
        if depth
        for dataset in list_datasets_recursively(path, depth - 1)
    ]


def _normalize_name(name: str) -> str:
    """Copies of a dataset spell its directory name differently."""
    return name.lower().replace("_", "-")


def find_dataset(root: Path, name: str) -> DatasetDirectories:
    """The public dataset `name` in `LAYOUTS`, or the dataset directory `name`, at or below `root`."""
    layout = LAYOUTS.get(name)
    accepted_names = {
        _normalize_name(alias)
        for alias in ((name, Path(layout.images).parent.name, *layout.aliases) if layout else [name])
    }
    # An archive may or may not extract into an enclosing directory.
    parents = (root, *_list_subdirectories(root)) if layout else ()
    nested = [path for parent in parents for path in _list_subdirectories(parent)]
    matching = [path for path in nested if _normalize_name(path.name) in accepted_names]
    is_split_name = name in ("train", "test")
    for directory in (root / name, *matching, root):
        # With another name, a directory of `image` and `mask` could be any dataset, even the test set.
        has_accepted_name = is_split_name or _normalize_name(directory.absolute().name) in accepted_names
        datasets = [
            dataset
            for dataset in list_datasets_in(directory)
            if _identify_public_dataset(dataset) == name
            or (has_accepted_name and not (layout and _identify_public_dataset(dataset)))
        ]
        if len(datasets) > 1:
            choices = ", ".join(f"{dataset.images.name} with {dataset.masks.name}" for dataset in datasets)
            raise WigsegError(f"{directory}: dataset {name} is ambiguous: {choices}")
        if datasets:
            return datasets[0]
    if layout:
        raise WigsegError(
            f"{name} is not in {root}. Expected:\n"
            f"  {root / layout.images}/*.jpg\n  {root / layout.masks}/*.png\n"
            f"Get it from {layout.source}, or pass its location as --data."
        )
    directory = root if is_split_name else root / name
    raise WigsegError(
        f"No samples for dataset {name!r} in {root}. Expected:\n"
        f"  {directory}/images/x.jpg\n  {directory}/masks/x.png\n"
        f"Pass your directory as --data. The public datasets are {', '.join(LAYOUTS)}."
    )


def _identify_public_dataset(dataset: DatasetDirectories) -> str | None:
    """The public dataset that the mask directory's name identifies, if any."""
    if dataset.masks.name.lower() in ("masks", "mask", "gt"):
        return None
    return next(
        (name for name, layout in LAYOUTS.items() if Path(layout.masks).name == dataset.masks.name), None
    )
