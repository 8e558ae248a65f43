"""Distills a larger model's context branch."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn

from wigseg.checkpoints.building import build_trained_model
from wigseg.geometry.pyramid import clamp_logits
from wigseg.models.backbones.feature_cache import FeatureCache
from wigseg.models.losses.step import Step
from wigseg.ops.sampling import resize_images, sample_boxes, upsample_bilinear


class Teacher:
    """A trained model's context branch. It is not a module, so the student's checkpoints exclude it."""

    def __init__(self, checkpoint: str, cache_dir: str) -> None:
        self.model = build_trained_model(checkpoint)
        digest = hashlib.sha256()
        for module in (self.model.context, self.model.context_head):
            for weight in module.state_dict().values():
                digest.update(weight.float().contiguous().numpy().tobytes())
        self.cache = FeatureCache(Path(cache_dir, f"teacher-{digest.hexdigest()[:16]}"))

    @torch.no_grad()
    def encode_images(self, images: Tensor) -> list[Tensor]:
        """RGB (B, 3, S, S) -> the last feature map (B, C, h, w), and the logits (B, 1, h', w')."""
        context = self.model.context
        if context.normalize.scale.device != images.device:
            self.model.to(images.device)
        if size := getattr(context.backbone, "img_size", None):
            images = resize_images(images, (size, size))
        feature_maps = context(images)
        return [F.group_norm(feature_maps[-1], 1), clamp_logits(self.model.context_head(feature_maps).logits)]


@MODELS.register_module()
class DistillationLoss(nn.Module):
    """The student's mask matches the teacher's, and its last feature maps predict the teacher's features.

    The teacher runs on each of the student's inputs. With the pipeline step `KeepWhole`, it runs only once on
    each full image, which suits a CPU; its cached outputs are then cropped and flipped like the input.

    Args:
        teacher: Its checkpoint.
        channels: Of the student's last feature maps. They are summed at the size of the first.
        cache_dir: The directory of the teacher's cached outputs.
    """

    def __init__(self, teacher: str, channels: Sequence[int], cache_dir: str = "work_dirs/features") -> None:
        super().__init__()
        self.teacher = Teacher(teacher, cache_dir)
        width = self.teacher.model.context.channels[-1]
        self.predictors = nn.ModuleList(nn.Conv2d(in_channels, width, 1) for in_channels in channels)

    def forward(self, step: Step) -> dict[str, Tensor]:
        teacher, batch = self.teacher, step.batch
        if "whole" in batch:
            features, logits = teacher.cache.get_features(
                batch["whole"], teacher.encode_images, torch.float32
            )
            boxes = batch["frame"][:, None]  # (B, 1, 4)
        else:
            features, logits = teacher.encode_images(batch["view"])
            boxes = torch.arange(4, device=logits.device).ge(2).expand(len(logits), 1, 4)  # (0, 0, 1, 1)
        feature_maps = step.maps[-len(self.predictors) :]
        size, student_logits = feature_maps[0].shape[2:], step.context.logits
        predicted = sum(
            upsample_bilinear(predict(F.group_norm(x, 1)), size)
            for predict, x in zip(self.predictors, feature_maps, strict=True)
        )
        assert isinstance(predicted, Tensor)
        masks = sample_boxes(logits, boxes, student_logits.shape[2:]).sigmoid()
        errors = {
            "teacher_features": 1
            - F.cosine_similarity(predicted.float(), sample_boxes(features, boxes, size)),
            "teacher_mask": F.binary_cross_entropy_with_logits(student_logits, masks, reduction="none"),
        }
        has_target = boxes[:, 0].any(1)  # A composited input has no box in the full image.
        return {name: (error.flatten(1).mean(1) * has_target).mean() for name, error in errors.items()}
