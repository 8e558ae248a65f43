"""The included losses. Each takes a `Step`, and returns None if it does not apply to the model."""

from mmseg.registry import MODELS
from torch import Tensor, nn

from wigseg.models.heads.multi_mask_head import MultiMaskContext
from wigseg.models.losses.definitions import (
    attention_guided_loss,
    bce_iou_loss,
    compute_boundary_weights,
    confident_correction_loss,
    edge_loss,
    gradient_loss,
    multi_mask_losses,
)
from wigseg.models.losses.step import CropStep, Step
from wigseg.ops.sampling import resize_images, upsample_bilinear

LossOutput = Tensor | dict[str, Tensor] | None


class CropLoss(nn.Module):
    """A loss on the detail branch's crops."""

    def forward(self, step: Step) -> LossOutput:
        return None if step.crops is None else self.compute_crop_loss(step.crops)

    def compute_crop_loss(self, crops: CropStep) -> LossOutput:
        raise NotImplementedError


@MODELS.register_module()
class CoarseLoss(nn.Module):
    """BCE + IoU of the coarse mask. With `boundary_gain`, pixels near the true edge weigh more."""

    def __init__(self, boundary_gain: float = 0.0) -> None:
        super().__init__()
        self.boundary_gain = boundary_gain

    def forward(self, step: Step) -> LossOutput:
        masks = step.batch["view_mask"] / 255
        weights = compute_boundary_weights(masks, self.boundary_gain) if self.boundary_gain else None
        return bce_iou_loss(upsample_bilinear(step.context.logits, masks.shape[2:]), masks, weights)


@MODELS.register_module()
class MultiMaskLoss(nn.Module):
    """Trains the best of a `MultiMaskHead`'s masks, the others by `relaxation`, and each predicted IoU."""

    def __init__(self, relaxation: float = 0.05) -> None:
        super().__init__()
        self.relaxation = relaxation

    def forward(self, step: Step) -> LossOutput:
        context = step.context
        if not isinstance(context, MultiMaskContext):
            return None
        masks = resize_images(step.batch["view_mask"] / 255, context.candidates.shape[2:])
        return multi_mask_losses(context.candidates, context.predicted_ious, masks, self.relaxation)


@MODELS.register_module()
class MaskLoss(CropLoss):
    """BCE + IoU of the refined mask."""

    def compute_crop_loss(self, crops: CropStep) -> LossOutput:
        return bce_iou_loss(crops.logits, crops.masks, crops.valid)


@MODELS.register_module()
class SideLoss(CropLoss):
    """BCE + IoU of each branch's auxiliary head."""

    def compute_crop_loss(self, crops: CropStep) -> LossOutput:
        if (grafted := crops.decoded.grafted) is None:
            return None
        masks, valid = crops.downsample_masks(grafted.stride)
        detail, context = (bce_iou_loss(logits, masks, valid) for logits in grafted.auxiliary_logits)
        return {"detail_side": detail, "context_side": context}


@MODELS.register_module()
class AttentionLoss(CropLoss):
    """PGNet's attention-guided loss."""

    def compute_crop_loss(self, crops: CropStep) -> LossOutput:
        grafted = crops.decoded.grafted
        if grafted is None or not hasattr(grafted.grafting, "attention_matrix"):
            return None
        features = grafted.detail, grafted.context
        return attention_guided_loss(
            grafted.grafting, features, grafted.auxiliary_logits, *crops.downsample_masks(grafted.stride)
        )


@MODELS.register_module()
class EdgeLoss(CropLoss):
    """BCE + absolute error within `radius` pixels of an edge or of an uncertain pixel."""

    def __init__(self, radius: int = 3) -> None:
        super().__init__()
        self.radius = radius

    def compute_crop_loss(self, crops: CropStep) -> LossOutput:
        return edge_loss(crops.logits, crops.masks, crops.valid, self.radius)


@MODELS.register_module()
class GradientLoss(CropLoss):
    """The total variation of the error, which penalizes speckle."""

    def compute_crop_loss(self, crops: CropStep) -> LossOutput:
        return gradient_loss(crops.logits, crops.masks, crops.valid)


@MODELS.register_module()
class SettledLoss(CropLoss):
    """Penalizes corrections where the prior is confident and correct."""

    def compute_crop_loss(self, crops: CropStep) -> LossOutput:
        return confident_correction_loss(
            crops.decoded.correction, crops.prior, crops.masks, crops.valid, crops.confidence_threshold
        )
