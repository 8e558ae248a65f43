"""Clicks and brush strokes that correct a mask, and boxes that must not tear an object."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.selection_helpers import FakeSam, build_fake_selector, draw_rectangles
from tests.test_selection import FAR, IMAGE, LEFT, NEIGHBOR, TWIN, compute_iou, draw_mask, draw_mask_with_hair
from wigseg import Predictor, WigsegError
from wigseg.regions import compute_distance_to
from wigseg.selection import Correction, Prompt, extra
from wigseg.selection.proposals import Proposal, select_whole_object
from wigseg.selection.sam import MaskProposals


class PartSam(FakeSam):
    """Like SAM, it proposes an object, a part and a subpart for a click, and scores the parts higher."""

    def predict_masks(self, embedding, prompt, prior_logits=None, multimask=False):
        proposals = super().predict_masks(embedding, prompt)
        if prompt.box or not multimask:
            return proposals
        center = np.divide(prompt.points[0], embedding.window[2:]) * 256
        distance = np.abs(np.indices((256, 256))[::-1] - center[:, None, None]).max(0)
        logits = [np.where(distance < size, proposals.logits[0], -20) for size in (256, 3, 10)]
        return MaskProposals(np.float32(logits), np.array([0.3, 0.95, 0.9]))


def open_selection(automatic_mask, image=IMAGE):
    selector = build_fake_selector(automatic_mask)
    selector.sam = PartSam()
    return selector.open(image)


@pytest.mark.parametrize(
    ("boxes", "tool", "point", "expected_boxes"),
    [
        ([LEFT], "add", (1000, 200), [LEFT, FAR]),
        ([LEFT], "add", (600, 300), [LEFT, NEIGHBOR]),
        ([], "add", (1000, 200), [FAR]),
        ([FAR, TWIN], "add", (1000, 200), [FAR, TWIN]),
        ([(100, 100, 500, 400)], "add", (300, 450), [LEFT]),
        ([LEFT, NEIGHBOR], "remove", (600, 300), [LEFT]),
        ([LEFT, (900, 100, 1200, 200)], "remove", (300, 300), [(900, 100, 1200, 200)]),
        ([LEFT], "remove", (1000, 200), [LEFT]),
        ([LEFT, FAR, TWIN], "keep", (1000, 200), [FAR]),
        ([LEFT], "keep", (300, 300), [LEFT]),
        ([LEFT], "keep", (1000, 200), [FAR]),
    ],
)
def test_correct_mask_click_changes_whole_object_only(boxes, tool, point, expected_boxes):
    selection, mask, expected = open_selection(draw_mask(LEFT)), draw_mask(*boxes), draw_mask(*expected_boxes)
    corrected = selection.correct_mask(mask, Correction(tool, point))
    assert compute_iou(corrected, expected) > 0.97 and np.array_equal(mask, draw_mask(*boxes))
    is_distant = compute_distance_to(mask != expected) > 30
    assert np.array_equal(corrected[is_distant], mask[is_distant])
    preview = selection.preview_correction(mask, Correction(tool, point))
    assert preview.mean() == pytest.approx(expected.mean(), rel=0.04)


def test_correct_mask_keep_separates_touching_objects_and_keeps_hair():
    mask = draw_mask_with_hair(LEFT, NEIGHBOR)
    kept = build_fake_selector(mask).open(IMAGE).correct_mask(mask, Correction("keep", (300, 300)))
    assert np.array_equal(kept[:, :440], mask[:, :440]) and not kept[:, 520:].any()


def test_correct_mask_add_makes_uncertain_object_opaque():
    mask = draw_mask(LEFT) + draw_mask(FAR) // 5 * 3
    corrected = open_selection(mask).correct_mask(mask, Correction("add", (1000, 200)))
    assert (corrected[120:380, 920:1180] == 255).all()


def test_selection_point_outside_match_adds_whole_object():
    prompt = Prompt(phrase="red box", points=(1000, 200))
    assert compute_iou(open_selection(draw_mask(LEFT)).mask(prompt), draw_mask(LEFT, FAR)) > 0.97


@pytest.mark.parametrize(
    ("proposals", "expected_area"),
    [
        ([(100, 0.3, 0.9), (30, 0.95, 0.97), (5, 0.9, 0.9)], 100),  # An animal, its head and its nose.
        ([(100, 0.7, 0.7), (60, 0.99, 0.99), (20, 0.8, 0.7)], 60),  # An object with its neighbor.
        ([(100, 0.4, 0.1), (20, 0.97, 0.98), (5, 0.3, 0.5)], 20),  # The largest is noise.
        ([(100, 0.4, 0.1), (20, 0.5, 0.3)], 20),
    ],
)
def test_select_whole_object_returns_expected_proposal(proposals, expected_area):
    region = select_whole_object([Proposal(np.ones(area, bool), *scores) for area, *scores in proposals])
    assert len(region) == expected_area


@pytest.mark.parametrize(
    ("tear", "value"),
    [
        (np.s_[250:350, 250:350], 0),
        (np.s_[250:350, 250:350], 150),
        (np.s_[298:304], 0),
        (np.s_[440:, 400:], 0),
    ],
    ids=["hole", "uncertain", "crack", "corner"],
)
def test_selection_box_is_whole_where_automatic_mask_is_torn(tear, value):
    automatic_mask = draw_mask(LEFT)
    automatic_mask[tear] = value
    mask = build_fake_selector(automatic_mask).open(IMAGE).mask(Prompt(LEFT))
    assert mask[110:490, 110:490].min() > 223


def test_selection_box_keeps_small_confident_holes():
    automatic_mask = draw_mask(LEFT)
    automatic_mask[300:308, 300:308] = 0
    assert np.array_equal(build_fake_selector(automatic_mask).open(IMAGE).mask(Prompt(LEFT)), automatic_mask)


def test_selection_box_drops_uncertain_fragment():
    class FragmentSam(FakeSam):
        def predict_masks(self, *arguments, **options):
            proposals = super().predict_masks(*arguments, **options)
            proposals.logits[0, 20:34, 40:46] = 2
            return proposals

    selector = build_fake_selector(draw_mask())
    selector.sam = FragmentSam()
    mask = selector.open(IMAGE).mask(Prompt((50, 20, 550, 550)))
    assert not mask[:90].any() and mask[110:490, 110:490].all()


coordinates = st.tuples(st.integers(0, 149), st.integers(0, 59))
corrections = st.builds(Correction, st.sampled_from(["add", "remove"]), coordinates) | st.builds(
    Correction, st.sampled_from(["restore", "erase"]), st.lists(coordinates, min_size=1), st.integers(1, 200)
)


@given(st.lists(corrections, max_size=3))
def test_correct_mask_moves_values_in_one_direction(steps):
    mask = cv2.blur(draw_mask(LEFT, NEIGHBOR)[::10, ::10], (3, 3))
    selection = open_selection(mask, IMAGE[::10, ::10].copy())
    for correction in steps:
        previous, mask = mask, selection.correct_mask(mask, correction)
        x, y = map(int, correction.points[0])
        if correction.tool in ("add", "restore"):
            assert (mask >= previous).all() and mask[y, x] > 128
        else:
            assert (mask <= previous).all() and mask[y, x] <= 128


def test_correct_mask_stroke_follows_closed_path_outside_image_without_select_extra(monkeypatch):
    selection = open_selection(draw_mask(), draw_rectangles(IMAGE.shape[:2]))
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    stroke = Correction("restore", [(100, 100), (300, -50), (300, 300), (100, 300), (100, 100)], 10)
    mask = selection.correct_mask(draw_mask(), stroke)
    assert mask[200, 91:110].all() and not mask[200, 112:288].any()
    assert np.array_equal(selection.correct_mask(mask, Correction("keep", (100, 200))), mask)


@pytest.fixture(scope="module")
def lite_selection():
    image = draw_rectangles((400, 600), ("red", (100, 50, 300, 350)))
    noise = np.random.default_rng(0).integers(-4, 5, image.shape)
    return Predictor(model="lite").selector.open((cv2.blur(image, (2, 2)) + noise).astype(np.uint8))


@pytest.mark.parametrize("offset", [-7, 7])
@pytest.mark.parametrize(("tool", "right", "x"), [("erase", 330, 324), ("restore", 270, 276)])
def test_correct_mask_stroke_snaps_to_edge_with_lite_model(lite_selection, tool, right, x, offset):
    mask = draw_mask((100, 50, right, 350), shape=(400, 600))
    corrected = lite_selection.correct_mask(
        mask, Correction(tool, [(x + offset, 100), (x + offset, 300)], 24)
    )
    boundary = 100 + (corrected[120:280, 100:] > 128).argmin(1)
    assert np.abs(boundary - 300).mean() < 2
    assert np.array_equal(corrected[:, :220], mask[:, :220])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("paint", (5, 5)), "tool must be one of"),
        (("add", [(5, 5), (6, 6)]), "one point"),
        (("keep", (5, 5), 3), "no radius"),
        (("erase", [], 3), "needs points"),
        (("erase", (5, 1e9), 3), "coordinates up to"),
        (("erase", (5, 5)), "radius must be"),
        (("restore", (5, 5), float("nan")), "radius must be"),
        (("add", (1500, 5)), "outside the image"),
    ],
)
def test_correct_mask_invalid_correction_raises(arguments, message):
    with pytest.raises(WigsegError, match=message):
        open_selection(draw_mask()).correct_mask(draw_mask(), Correction(*arguments))
