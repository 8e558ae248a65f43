"""Records inference: the mask after each pass, and the regions that the pass ran on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wigseg.models import Context, GraftingSegmentor, Refiner
from wigseg.models.refinement.refiner import ContextPass, DetailPass
from wigseg.models.refinement.tiling import refine_at_origins
from wigseg.ops.sampling import upsample_bilinear


class MaskSnapshot(NamedTuple):
    """The result of a global, zoom or detail pass."""

    name: str
    description: str  # The input size, and the number of ROIs or tiles.
    mask: np.ndarray  # uint8 (H, W), at the image's size.
    boxes: np.ndarray  # (n, 4): the ROIs or tiles, as fractions of the image.


class PassInputs(NamedTuple):
    """The inputs of a detail pass."""

    context: Context
    images: Tensor  # (1, 3, H, W), at the size of the pass.
    prior: Tensor  # Logits (1, 1, h, w).


@contextmanager
def register_forward_hooks(hooks: dict[nn.Module, Callable]) -> Iterator[None]:
    """Register each module's forward hook until the `with` block ends."""
    with ExitStack() as stack:
        for module, hook in hooks.items():
            stack.enter_context(module.register_forward_hook(hook))
        yield


class InferenceRecorder:
    """Predicts one mask, without flipping, and fills `snapshots` and `passes`."""

    def __init__(self, model: GraftingSegmentor, **settings: Any) -> None:
        self.model = model
        self.refiner = Refiner(model, self._record_pass, **settings | {"flip": False, "scales": (1,)})
        self.snapshots: list[MaskSnapshot] = []
        self.passes: list[PassInputs] = []

    def __call__(self, image: Tensor) -> Tensor:
        """uint8 RGB (H, W, 3) -> the foreground probability as uint8 (H, W)."""
        self._image_size = image.shape[:2]
        return self.refiner(image)

    def _record_pass(self, record: ContextPass | DetailPass) -> None:
        boxes = np.empty((0, 4))
        if isinstance(record, ContextPass):
            name, description = "Global pass", f"{record.input_size}×{record.input_size}"
            if record.rois:
                name, boxes = "Zoom pass", np.array(record.rois)
                description += f", {_format_count(len(boxes), 'ROI')}"
        else:
            self.passes.append(PassInputs(record.context, record.images, record.prior))
            height, width = record.images.shape[2:]
            name, description = f"Pass {len(self.passes)}", f"{width}×{height}"
            if record.tile_origins is not None:
                starts = np.reshape(record.tile_origins, (-1, 2))[:, ::-1]
                corners = np.hstack([starts, starts + self.refiner.settings.tile])
                boxes = (corners / ([width, height] * 2)).clip(0, 1)
                description += f", {_format_count(len(boxes), 'tile')}"
        mask = upsample_bilinear(record.logits, self._image_size)[0, 0].sigmoid_().mul_(255).round_().byte()
        self.snapshots.append(MaskSnapshot(name, description, mask.cpu().numpy(), boxes))

    def rerun_pass(self, inputs: PassInputs, crop: Sequence[int]) -> None:
        """Run a pass densely on the pixels in `crop` (left, top, right, bottom), to trigger forward hooks."""
        (left, top, right, bottom), images = crop, inputs.images
        origins, crop_size = torch.tensor([[top, left]]), torch.tensor([bottom - top, right - left])
        refine = partial(self.model.refine_crops, inputs.context)
        with self.refiner.enable_inference_mode(images.device):
            prior = upsample_bilinear(inputs.prior, images.shape[2:])
            refine_at_origins(images, prior, refine, origins, crop_size)


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
