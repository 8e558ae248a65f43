"""Training and testing. Importing this package registers every type that the configs use."""

import wigseg.datasets.dataset
import wigseg.datasets.transforms
import wigseg.evaluation.metric
import wigseg.models  # noqa: F401
from wigseg.engine.before_after_hook import BeforeAfterHook
from wigseg.engine.checkpoint_hook import SafeCheckpointHook
from wigseg.engine.mixed_precision import MixedPrecisionWrapper
from wigseg.engine.muon import MuonAdamW
from wigseg.engine.picture_hook import PictureHook
from wigseg.engine.runner import SafeRunner
from wigseg.engine.schedule import WarmupCosineLR
from wigseg.engine.vis_backend import GuardedLocalVisBackend
from wigseg.engine.weight_interpolation_hook import BlendBackHook

__all__ = [
    "BeforeAfterHook",
    "BlendBackHook",
    "GuardedLocalVisBackend",
    "MixedPrecisionWrapper",
    "MuonAdamW",
    "PictureHook",
    "SafeCheckpointHook",
    "SafeRunner",
    "WarmupCosineLR",
]
