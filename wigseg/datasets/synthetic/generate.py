"""Write synthetic scenes as a dataset directory."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from wigseg.datasets.samples import Sample, list_files
from wigseg.datasets.synthetic.scenes import generate_empty_scene, generate_layout, synthesize_scene
from wigseg.datasets.synthetic.textures import TextureSampler
from wigseg.errors import WigsegError
from wigseg.io.encoders import encode_png
from wigseg.io.images import read_header, read_image
from wigseg.io.masks import read_mask
from wigseg.io.provenance import Provenance, compute_hash, hash_values, read_provenance
from wigseg.io.results import open_result, write_result

LAYOUT_SIZE = 400


def generate_dataset(
    output_directory: Path,
    count: int,
    shape: tuple[int, int],
    seed: int = 0,
    layouts: Sequence[Sample] = (),
    textures: TextureSampler | None = None,
    empty: float = 0.0,
) -> None:
    """Write `count` scenes of `shape` (H, W) to `images` and `masks` in `output_directory`.

    Args:
        output_directory: It must contain no other files.
        layouts: Low-resolution real samples to take the layouts from. Without any, the objects are random.
        empty: The fraction of scenes that have no object.
    """
    textures = textures or TextureSampler()
    texture_hashes = [compute_hash(image.tobytes()) for image in textures.images]
    source = hash_values(shape, seed, empty, [sample.name for sample in layouts], texture_hashes)
    provenance = Provenance(source, "scene")
    # Scenes that are mixed with other files would be trained on by accident.
    if output_directory.exists() and any(
        read_provenance(path) != provenance for path in list_files(output_directory)
    ):
        raise WigsegError(f"{output_directory}: is not empty, and contains files other than these scenes")
    order = np.random.default_rng(seed).permutation(len(layouts))
    for index in tqdm(range(count), unit="scene", disable=None):
        rng = np.random.default_rng([seed, index])
        mask: np.ndarray
        if rng.random() < empty:
            image, mask = generate_empty_scene(shape, textures, rng), np.zeros(shape, np.uint8)
        else:
            if layouts:
                sample = layouts[order[index % len(layouts)]]
                layout = read_image(sample.image).rgb, read_mask(sample.mask, read_header(sample.image))
            else:
                height, width = (max(length * LAYOUT_SIZE // max(shape), 8) for length in shape)
                layout = generate_layout((height, width), rng)
            zoom = max(shape) / max(layout[1].shape)
            upsampled = [cv2.resize(array, shape[::-1], interpolation=cv2.INTER_CUBIC) for array in layout]
            image, mask = synthesize_scene(
                upsampled[0], upsampled[1], zoom, textures, rng, keep_color_probability=1
            )
        with open_result(output_directory / "images" / f"{index:05}.jpg", provenance) as file:
            Image.fromarray(image).save(file, "JPEG", quality=95)
        write_result(output_directory / "masks" / f"{index:05}.png", encode_png(mask), provenance)
