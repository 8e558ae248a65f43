"""The CLIP embedding of each labeled object, with a disk cache."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from wigseg.errors import WigsegError
from wigseg.io.files import write_bytes
from wigseg.io.images import to_model_input
from wigseg.io.masks import MASK_THRESHOLD, read_image_and_mask
from wigseg.io.provenance import compute_hash
from wigseg.selection.clip import Clip, crop_object
from wigseg.selection.labels import Label

BATCH_SIZE = 8


class Example(NamedTuple):
    label: Label
    image_hash: str  # Of the file's content, so that it identifies a renamed or copied image.


def build_examples(labels: Sequence[Label]) -> list[Example]:
    hashes = {path: compute_hash(path) for path in {label.image_path for label in labels}}
    return [Example(label, hashes[label.image_path]) for label in labels]


def _read_crop(label: Label, size: int) -> np.ndarray:
    image, mask = read_image_and_mask(label.image_path, label.mask_path)
    if mask.max() <= MASK_THRESHOLD:
        raise WigsegError(f"{label.mask_path}: is empty, so there is no '{label.pair}' to learn from")
    return crop_object(to_model_input(image), mask, size)


def encode_examples(clip: Clip, examples: Sequence[Example], cache_directory: Path) -> Tensor:
    """Unit vectors (n, D). Each is cached in a file whose name is the hash of all its inputs."""

    def get_cache_path(example: Example) -> Path:
        mask_hash = compute_hash(example.label.mask_path)
        key = f"{clip.weights_hash} {clip.runtime.dtype} {example.image_hash} {mask_hash}"
        return cache_directory / f"{compute_hash(key.encode())}.npy"

    paths = [get_cache_path(example) for example in examples]
    missing = [(path, label) for path, (label, _) in zip(paths, examples, strict=True) if not path.exists()]
    for start in tqdm(range(0, len(missing), BATCH_SIZE), "CLIP", unit="batch", disable=None, leave=False):
        batch = missing[start : start + BATCH_SIZE]
        embeddings = clip.encode_crops([_read_crop(label, clip.input_size) for _, label in batch])
        for (path, _), embedding in zip(batch, embeddings.cpu().numpy(), strict=True):
            np.save(content := BytesIO(), embedding)
            write_bytes(path, content.getbuffer())
    return torch.from_numpy(np.stack([np.load(path) for path in paths])).to(clip.runtime.device)
