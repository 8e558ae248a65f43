"""The public datasets that selection is measured on, as images with labeled instances."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wigseg.datasets.samples import match_directories
from wigseg.io.masks import MASK_THRESHOLD, read_image_and_mask, read_prediction
from wigseg.regions import find_bounding_box
from wigseg.selection.prompt import BoxCoordinates

UNLABELED = 128  # GrabCut's value for the boundary band, which is not scored.


class Instance(NamedTuple):
    name: str
    region: np.ndarray  # bool (H, W)
    box: BoxCoordinates
    valid: np.ndarray | bool = True


class Scene(NamedTuple):
    image_path: Path
    instances: list[Instance]  # Largest first.
    absent_names: tuple[str, ...] = ()  # Names of classes that are not in the image.


def create_instance(name: str, region: np.ndarray, valid: np.ndarray | bool = True) -> Instance:
    return Instance(name, region, find_bounding_box(region), valid)


def _read_coco_scenes(directory: Path) -> Iterator[Scene]:
    from pycocotools import mask as coco_mask

    annotations = json.loads((directory / "annotations/instances_train2017.json").read_text())
    names = {category["id"]: category["name"] for category in annotations["categories"]}
    for image in annotations["images"]:
        instances = []
        for record in (record for record in annotations["annotations"] if record["image_id"] == image["id"]):
            region = np.zeros((image["height"], image["width"]), bool)  # A crowd has no region.
            if not record["iscrowd"]:
                region |= coco_mask.decode(coco_mask.frPyObjects(record["segmentation"], *region.shape)).any(
                    2
                )
            instances.append(create_instance(names[record["category_id"]], region))
        absent_names = tuple(
            name for name in names.values() if name not in {instance.name for instance in instances}
        )
        instances.sort(key=lambda instance: -instance.region.sum())
        yield Scene(directory / "train2017" / image["file_name"], instances, absent_names)


def read_scenes(directory: Path) -> Iterator[Scene]:
    """Read COCO's train2017, GrabCut, or a directory with `images` and `masks`."""
    if (directory / "annotations").is_dir():
        yield from _read_coco_scenes(directory)
    elif (directory / "boundary_GT").is_dir():
        for sample in match_directories(directory / "data_GT", directory / "boundary_GT").samples:
            levels = read_prediction(sample.mask)
            yield Scene(sample.image, [create_instance("", levels > UNLABELED, levels != UNLABELED)])
    else:
        for sample in match_directories(directory / "images", directory / "masks").samples:
            yield Scene(
                sample.image,
                [create_instance("", read_image_and_mask(sample.image, sample.mask)[1] > MASK_THRESHOLD)],
            )
