"""The interface between inference and the model."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor, nn

from wigseg.models.branch import ContextBranch, DetailBranch
from wigseg.models.cnn_branch import CnnBranch
from wigseg.models.heads.context_head import Context
from wigseg.settings import InferenceSettings


class Segmentor(Protocol):
    """The members of `GraftingSegmentor` that inference uses."""

    view_size: int
    coarse_gain: float
    test_cfg: InferenceSettings
    context: ContextBranch
    detail: DetailBranch | None
    cnn: CnnBranch | None

    @property
    def can_mix_images(self) -> bool: ...

    def modules(self) -> Iterator[nn.Module]: ...

    def extract_feat(self, images: Tensor, size: int | None = None) -> Context: ...

    def refine_crops(self, context: Context, crops: Tensor, prior: Tensor, boxes: Tensor) -> Tensor: ...
