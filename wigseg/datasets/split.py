"""The training and validation splits, and the hashes that identify training images."""

import hashlib
from collections.abc import Sequence

from wigseg.datasets.samples import Sample


def compute_validation_size(sample_count: int) -> int:
    """5% of a dataset and at most 500; of a small dataset, 20% and at most 10."""
    return min(max(sample_count // 20, min(sample_count // 5, 10), 1), 500, sample_count - 1)


def split_samples(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """The 'train' and 'val' splits. They depend only on the names, so they are the same on every machine."""

    def compute_split_key(sample: Sample) -> bytes:
        return hashlib.sha256(b"wigseg:" + sample.name.encode(errors="surrogateescape")).digest()

    validation_samples = set(sorted(samples, key=compute_split_key)[: compute_validation_size(len(samples))])
    return {
        "train": [sample for sample in samples if sample not in validation_samples],
        "val": [sample for sample in samples if sample in validation_samples],
    }


def compute_sample_hash(sample: Sample) -> str:
    """Hash the image's file name, size and 4 KiB of its content. It does not depend on the directory."""
    size = sample.image.stat().st_size
    with sample.image.open("rb") as file:
        file.seek(size // 2)
        payload = f"{sample.image.name}:{size}:".encode(errors="surrogateescape") + file.read(4096)
    return hashlib.sha256(payload).hexdigest()[:12]
