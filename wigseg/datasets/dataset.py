"""Images and masks as an mmseg dataset."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar

from mmengine.dataset import BaseDataset
from mmseg.registry import DATASETS

from wigseg.datasets.layouts import find_dataset
from wigseg.datasets.split import compute_sample_hash, split_samples
from wigseg.datasets.validation import list_validated_samples
from wigseg.errors import WigsegError


@DATASETS.register_module()
class SaliencyDataset(BaseDataset):
    """Images with masks, from one or more dataset directories.

    Args:
        data_root: The directory that contains the datasets.
        sets: Names of public datasets or of directories. A name listed twice is trained on twice as often.
        split: 'train' or 'val' for that split of each dataset; 'all' for testing.
        repeat: How many times an epoch iterates over the samples.
        leave_out: Hashes of samples to exclude, unless that would leave a dataset empty.
    """

    METAINFO: ClassVar[dict] = {"classes": ("background", "object"), "palette": [[0, 0, 0], [255, 255, 255]]}

    def __init__(
        self,
        data_root: str,
        sets: str | Sequence[str],
        split: str = "all",
        repeat: int = 1,
        leave_out: Collection[str] = (),
        **options: Any,
    ) -> None:
        if split not in ("train", "val", "all"):
            raise WigsegError(f"split must be 'train', 'val' or 'all', not {split!r}")
        self.sets, self.split, self.repeat = [sets] if isinstance(sets, str) else list(sets), split, repeat
        self.leave_out = set(leave_out)
        # Serializing these few records would save little memory, and costs a full garbage collection.
        super().__init__(data_root=str(data_root), **{"serialize_data": False, **options})

    def load_data_list(self) -> list[dict]:
        root, records = Path(self.data_root).expanduser(), []
        for name, directories in {name: find_dataset(root, name) for name in self.sets}.items():
            samples = list_validated_samples(directories)
            samples = samples if self.split == "all" else split_samples(samples)[self.split]
            if not samples:
                raise WigsegError(
                    f"{directories.images}: training needs at least two samples, one for validation"
                )
            hashes = {sample: compute_sample_hash(sample) for sample in samples}
            samples = [sample for sample in samples if hashes[sample] not in self.leave_out] or samples
            repeat_count = self.repeat * (self.sets.count(name) if self.split == "train" else 1)
            records += repeat_count * [
                {
                    "set_name": name,
                    "name": sample.name,
                    "img_path": str(sample.image),
                    "seg_map_path": str(sample.mask),
                    "hash": hashes[sample],
                }
                for sample in samples
            ]
        return records


def collect_sample_hashes(dataset: Any) -> set[str]:
    """The hashes of the samples in a built `dataset`, which may be wrapped or concatenated."""
    if children := getattr(dataset, "datasets", None):
        return set().union(*map(collect_sample_hashes, children))
    for name in ("dataset", "_dataset"):
        if name in vars(dataset):
            return collect_sample_hashes(getattr(dataset, name))
    if not isinstance(dataset, SaliencyDataset):
        return set()
    return {dataset.get_data_info(index).get("hash") for index in range(len(dataset))} - {None}
