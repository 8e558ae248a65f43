"""PGNet as a segmentor, with the paper's loss."""

import random
from typing import Any

import torch
from mmseg.registry import MODELS
from torch import Tensor

from wigseg.models.heads.context_head import Context
from wigseg.models.losses.definitions import attention_guided_loss, bce_iou_loss
from wigseg.models.pgnet.decoder import StaggeredDecoder
from wigseg.models.pgnet.encoders import PGNetEncoders
from wigseg.models.segmentor import GraftingSegmentor, stack_samples
from wigseg.ops.sampling import upsample_bilinear

AUXILIARY_WEIGHT = 1 / 8


@MODELS.register_module()
class PGNet(GraftingSegmentor):
    """Predicts at `view_size`², and upsamples. It has no detail branch in wigseg's sense, so no tiles.

    Args:
        pretrained, folder: As for `TimmEncoder`, for both encoders.
        train_cfg: `view_sizes` are the sizes that a training batch is resized to.
    """

    def __init__(
        self,
        view_size: int = 1024,
        pretrained: bool = False,
        folder: str | None = None,
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
    ) -> None:
        encoders = {"type": PGNetEncoders, "pretrained": pretrained, "folder": folder}
        decoder = {"type": StaggeredDecoder}
        super().__init__(
            encoders, view_size, context_head=decoder, losses=(), train_cfg=train_cfg, test_cfg=test_cfg
        )

    def _resize(self, images: Tensor, size: int) -> Tensor:
        """Without antialiasing, as the published weights were trained."""
        return upsample_bilinear(images.to(self.context.normalize.scale.dtype), (size, size))

    def extract_feat(self, images: Tensor, size: int | None = None) -> Context:
        """RGB (B, 3, H, W) from 0 to 255 -> the grafted transformer features, and the logits."""
        output = self.context_head(self.context(self._resize(images, size or self.view_size)))
        return Context(output.context, output.logits.to(self.context.normalize.scale.dtype))

    def loss(self, inputs: dict[str, Any], data_samples: dict[str, Any]) -> dict[str, Tensor]:
        """Return the losses of a batch from `PackCrops`."""
        batch = stack_samples(inputs | data_samples)
        size = random.choice(self.train_cfg.view_sizes or [self.view_size])
        images, masks = self._resize(batch["view"], size), self._resize(batch["view_mask"], size) / 255
        logits, detail, context = self.context_head(self.context(images))
        auxiliary_logits = self.context_head.detail_head(detail), self.context_head.context_head(context)
        grid_masks = upsample_bilinear(masks, detail.shape[2:]).float()
        detail_loss, context_loss = (AUXILIARY_WEIGHT * bce_iou_loss(x, grid_masks) for x in auxiliary_logits)
        attention_loss = attention_guided_loss(
            self.context_head.grafting,
            (detail, context),
            auxiliary_logits,
            grid_masks,
            torch.ones_like(grid_masks),
            include_uniform=True,
        )
        return {
            "loss_mask": bce_iou_loss(upsample_bilinear(logits, (size, size)), masks.float()),
            "loss_detail_side": detail_loss,
            "loss_context_side": context_loss,
            "loss_attention": attention_loss,
        }
