"""The losses. docs/extending.md shows how to add one."""

from wigseg.models.losses.distillation import DistillationLoss
from wigseg.models.losses.step import CropStep, Step
from wigseg.models.losses.terms import (
    AttentionLoss,
    CoarseLoss,
    CropLoss,
    EdgeLoss,
    GradientLoss,
    MaskLoss,
    MultiMaskLoss,
    SettledLoss,
    SideLoss,
)

__all__ = [
    "AttentionLoss",
    "CoarseLoss",
    "CropLoss",
    "CropStep",
    "DistillationLoss",
    "EdgeLoss",
    "GradientLoss",
    "MaskLoss",
    "MultiMaskLoss",
    "SettledLoss",
    "SideLoss",
    "Step",
]
