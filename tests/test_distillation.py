"""Distillation from a teacher that encodes the full image."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import pseudo_collate

from tests.helpers import build_tiny_segmentor, make_scene, make_tiny_config
from wigseg import WigsegError
from wigseg.datasets.transforms import Augment, KeepWhole, PackCrops, Reframe, SplitPhoto, VaryView
from wigseg.models import Context, TimmEncoder
from wigseg.models.losses import DistillationLoss, Step
from wigseg.ops.sampling import sample_boxes

Y, X = np.indices((200, 250))
COORDINATE_IMAGE = np.dstack([X, Y, X // 2]).astype(np.uint8)  # Each pixel's color encodes its coordinates.
MASK = np.uint8(255) * (np.hypot(Y - 70, X - 160) < 30)


def pack_sample(*steps, image=COORDINATE_IMAGE):
    sample = {"name": "image", "img": image, "mask": MASK}
    for step in (KeepWhole(32), *steps, SplitPhoto(32, crops=0), PackCrops()):
        sample = step(sample)
    return sample


def collate_samples(*samples):
    collated = pseudo_collate(samples)
    return {name: torch.stack(x) for name, x in (collated["inputs"] | collated["data_samples"]).items()}


@pytest.fixture
def teacher(tmp_path):
    model, path = build_tiny_segmentor(detail=None).eval(), tmp_path / "teacher.pth"
    model.context_head.to_logits.conv.weight.data *= 10
    torch.save({"meta": {"model": make_tiny_config(detail=None)}, "state_dict": model.state_dict()}, path)
    return model, {"teacher": str(path), "channels": [8], "cache_dir": str(tmp_path / "cache")}


@given(st.integers(0, 999))
def test_frame_locates_context_input_in_full_image(seed):
    np.random.seed(seed)
    batch = collate_samples(pack_sample(Reframe(most=0.2, closer=0.3), VaryView(closer=0.5)))
    sampled = sample_boxes(batch["whole"], batch["frame"][:, None], (32, 32))
    assert (sampled - batch["view"]).abs().mean() < 1


def test_geometric_augmentation_after_keep_whole_raises_error():
    with pytest.raises(WigsegError, match="before KeepWhole"):
        pack_sample(Augment([{"type": "HorizontalFlip"}]))


def test_distillation_loss_is_minimal_for_flipped_teacher_output(teacher):
    model, settings = teacher
    batch, loss = collate_samples(pack_sample(Reframe(trim=0, flip=1))), DistillationLoss(**settings)
    with torch.no_grad():
        context, feature_maps = model.extract_feat(batch["whole"]), model.context(batch["whole"])
    loss.predictors[0].load_state_dict({"weight": torch.eye(8)[..., None, None], "bias": torch.zeros(8)})
    aligned, misaligned = (
        loss(
            Step(
                batch,
                Context(context.features, context.logits.flip(axis)),
                None,
                [feature_maps[0].flip(axis)],
            )
        )
        for axis in (3, 2)
    )
    entropy = torch.distributions.Bernoulli(logits=context.logits).entropy().mean()
    assert abs(aligned["teacher_mask"] - entropy) < 0.005
    assert misaligned["teacher_mask"] > entropy + 0.05
    assert aligned["teacher_features"] < 0.005 < misaligned["teacher_features"]


def test_distillation_loss_is_zero_for_composited_input(teacher):
    student = build_tiny_segmentor(detail=None, losses=[{"type": "DistillationLoss", **teacher[1]}])
    texture = np.random.default_rng(0).normal(100, 10, COORDINATE_IMAGE.shape).astype(np.uint8)
    original, composited = (
        student.loss(**pseudo_collate([pack_sample(VaryView(bare=bare), image=texture)])) for bare in (0, 1)
    )
    assert all(loss > 0 for loss in original.values()) and not any(composited.values())
    assert not any("teacher" in key for key in student.state_dict())


def test_distillation_without_keep_whole_runs_teacher_on_students_input(teacher):
    model, settings = teacher
    sample = PackCrops()(SplitPhoto(32, crops=0)(dict(zip(("img", "mask"), make_scene(), strict=True))))
    batch, loss = collate_samples(sample), DistillationLoss(**settings)
    loss.predictors[0].load_state_dict({"weight": torch.eye(8)[..., None, None], "bias": torch.zeros(8)})
    with torch.no_grad():
        context = model.extract_feat(batch["view"])
        terms = loss(Step(batch, context, None, model.context(batch["view"])))
    entropy = torch.distributions.Bernoulli(logits=context.logits).entropy().mean()
    assert abs(terms["teacher_mask"] - entropy) < 0.001 and terms["teacher_features"] < 1e-5
    assert not Path(settings["cache_dir"]).exists()


def test_timm_encoder_freezes_matching_weights():
    encoder = TimmEncoder("test_convnext", (3,), frozen=("conv_dw",))
    assert all(weight.requires_grad != ("conv_dw" in key) for key, weight in encoder.named_parameters())
    with pytest.raises(WigsegError, match="'dw_conv'"):
        TimmEncoder("test_convnext", (3,), frozen=("dw_conv",))
