"""Pipeline transforms: load, augment, split into a context input and crops, and pack.

Until `SplitPhoto`, a sample has `img` (H, W, 3) and `mask` (H, W), both uint8. After it, a sample has the
context input `view`, its `view_mask`, and a list `crops` of `Crop`. If only the `LAZY_TRANSFORMS` come
between `LoadPair` and `SplitPhoto`, a large `img` and its `mask` are `LazyImage`.
"""

from wigseg.datasets.transforms.augment import Augment, Reframe
from wigseg.datasets.transforms.compositing import AddThinParts, PasteObjects, ReplayScenes
from wigseg.datasets.transforms.crops import Crop, SplitPhoto
from wigseg.datasets.transforms.frames import KeepWhole
from wigseg.datasets.transforms.loading import LoadPair
from wigseg.datasets.transforms.packing import PackCrops, PackPhoto
from wigseg.datasets.transforms.simulation import (
    RedrawCrops,
    SimulateDecisions,
    SimulateDoubt,
    SimulatePriors,
)
from wigseg.datasets.transforms.views import VaryView

LAZY_TRANSFORMS = ("Reframe", "KeepWhole")

__all__ = [
    "AddThinParts",
    "Augment",
    "Crop",
    "KeepWhole",
    "LoadPair",
    "PackCrops",
    "PackPhoto",
    "PasteObjects",
    "RedrawCrops",
    "Reframe",
    "ReplayScenes",
    "SimulateDecisions",
    "SimulateDoubt",
    "SimulatePriors",
    "SplitPhoto",
    "VaryView",
]
