from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from tests.selection_helpers import build_fake_selector
from tests.video_helpers import (
    RedSegmenter,
    compute_iou,
    create_texture,
    draw_disc_mask,
    draw_frame,
    segment_red,
)
from wigseg.io.images import DecodedImage
from wigseg.selection import Prompt
from wigseg.tracking import keyframe_segmenter
from wigseg.tracking.keyframe_segmenter import KeyframeSegmenter
from wigseg.tracking.tracker import propagate_masks

RED, BLUE = (220, 30, 30), (30, 30, 220)


def track_masks(frames, segmenter=None, **selection):
    models = SimpleNamespace(segmenter=segmenter or RedSegmenter(), backend=SimpleNamespace(uses_torch=True))
    return [mask for _, mask in KeyframeSegmenter(models, **selection).track_frames(frames)]


def test_propagate_masks_uses_few_keyframes_and_restarts_at_shot_boundary():
    frames = [DecodedImage(draw_frame(30 + 2 * index)) for index in range(21)]
    frames += [DecodedImage(draw_frame(100 - index, 1)[::-1].copy()) for index in range(10)]
    is_shot_start = []

    def segment_keyframe(frame, propagated):
        is_shot_start.append(propagated is None)
        return segment_red(frame), None

    for (mask, _), frame in zip(propagate_masks(frames, segment_keyframe), frames, strict=True):
        assert compute_iou(mask, segment_red(frame)) > 0.9
    assert sum(is_shot_start) == 2 and len(is_shot_start) <= len(frames) / 3


def test_propagate_masks_articulated_motion_keeps_moving_limb():
    frames = []
    for index in range(17):
        limb_end = np.array([64, 48]) + 40 * np.array([np.cos(0.3 * index), np.sin(0.3 * index)])
        frames.append(DecodedImage(cv2.line(draw_frame(64), (64, 48), limb_end.astype(int), RED, 7)))
    masks = propagate_masks(frames, lambda frame, _: (segment_red(frame), None))
    assert min(compute_iou(mask, segment_red(x)) for (mask, _), x in zip(masks, frames, strict=True)) > 0.95


def test_track_frames_transient_object_appears_in_its_frames_only():
    frames = [DecodedImage(draw_frame(60) if 11 <= index < 14 else create_texture(0)) for index in range(24)]
    assert [index for index, mask in enumerate(track_masks(frames)) if (mask > 127).sum() > 60] == [
        11,
        12,
        13,
    ]


def test_propagate_masks_large_frame_gives_downsampled_mask():
    frames = [DecodedImage(cv2.resize(draw_frame(30 + index), (1280, 960))) for index in range(4)]
    masks = propagate_masks(frames, lambda frame, _: (segment_red(frame), None))
    for (mask, _), frame in zip(masks, frames, strict=True):
        assert mask.shape == (768, 1024)
        assert compute_iou(cv2.resize(mask, (1280, 960)), segment_red(frame)) > 0.97


def test_track_frames_large_frame_refines_boundary_only():
    class ArtifactSegmenter(RedSegmenter):
        def refine_boundary(self, image, mask, context):
            assert max(mask.shape) == 1024 and context == "context"
            return segment_red(image) | (np.arange(1536) < 9) * np.uint8(255)  # Far from the boundary.

    frames = [DecodedImage(cv2.resize(draw_frame(40 + index), (1536, 1152))) for index in range(3)]
    for frame, mask in zip(frames, track_masks(frames, ArtifactSegmenter()), strict=True):
        assert np.array_equal(mask > 127, segment_red(frame) > 0)


def test_track_frames_input_mask_selects_one_of_two_salient_objects():
    positions = range(22, 60, 2)
    frames = [
        DecodedImage(np.where(draw_disc_mask(105)[..., None], draw_frame(105), draw_frame(x)))
        for x in positions
    ]
    for x, mask in zip(positions, track_masks(frames, mask=draw_disc_mask(22)), strict=True):
        assert compute_iou(mask, draw_disc_mask(x)) > 0.9


class ShapeClip:
    """A CLIP stub whose embedding tells a disc from a square."""

    def encode_object(self, rgb, mask):
        width, height = cv2.boundingRect(mask)[2:]
        return np.eye(2)[int(np.count_nonzero(mask) > 0.9 * width * height)]


class PromptableModels(RedSegmenter):
    """Red is salient, and its selector or an input mask can select any color."""

    def __init__(self):
        self.segmenter, self.backend = self, SimpleNamespace(uses_torch=True)
        self.selector = build_fake_selector(np.zeros((96, 128), np.uint8))
        self.selector.clip = ShapeClip()

    def refine_mask(self, image, mask, context):
        return (mask > 0) * np.uint8(255)


def draw_shot(seed, blue_disc_x=None, blue_square_x=None):
    """Four frames with a salient red disc, and the expected mask of the blue disc."""
    background = np.random.default_rng(seed).integers(0, 120, (48, 64, 1), np.uint8).repeat(3, axis=2)
    rgb = cv2.circle(cv2.resize(background, (128, 96)), (24 + 20 * seed, 20), 15, RED, -1)
    expected = np.zeros((96, 128), np.uint8) if blue_disc_x is None else draw_disc_mask(blue_disc_x, 68, 14)
    rgb[expected > 0] = BLUE
    if blue_square_x is not None:
        rgb[50:86, blue_square_x : blue_square_x + 36] = BLUE
    return [(DecodedImage(rgb), expected)] * 4


@pytest.mark.parametrize(
    ("selection", "has_selector"),
    [
        ({"prompt": Prompt(box=(14, 52, 46, 84))}, True),
        ({"prompt": Prompt(points=(30, 68))}, True),
        ({"mask": draw_disc_mask(30, 68, 14)}, True),
        ({"mask": draw_disc_mask(30, 68, 14)}, False),
    ],
)
def test_track_frames_after_shot_boundary_gives_prompted_object_or_nothing(
    monkeypatch, selection, has_selector
):
    pytest.importorskip("open_clip")
    monkeypatch.setattr(keyframe_segmenter, "_has_selector", lambda _: has_selector)
    shots = draw_shot(0, 30) + draw_shot(1, 100) + draw_shot(2) + draw_shot(3, 50)
    if has_selector:  # Color alone cannot reject a distractor of the same color.
        shots += draw_shot(4, None, 10) + draw_shot(1, 100, 10)
    frames, expected_masks = zip(*shots, strict=True)
    segmenter = KeyframeSegmenter(PromptableModels(), **selection)
    for (_, mask), expected in zip(segmenter.track_frames(frames), expected_masks, strict=True):
        assert compute_iou(mask, expected) > 0.85 if expected.any() else not mask.any()
    assert "not found in some frames" in segmenter.get_warning()
