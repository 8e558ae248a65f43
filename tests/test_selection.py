"""Prompts, and which region each of them selects."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import run_cli, save_image
from tests.selection_helpers import build_fake_selector, draw_rectangles
from wigseg import WigsegError
from wigseg.regions import compute_distance_to
from wigseg.selection import Prompt, extra
from wigseg.selection.sam_prompts import compute_sam_window

SHAPE = (600, 1500)
LEFT, NEIGHBOR, FAR, TWIN = (
    (100, 100, 500, 500),
    (500, 200, 700, 500),
    (900, 100, 1200, 400),
    (1300, 50, 1480, 550),
)
IMAGE = draw_rectangles(SHAPE, ("red", LEFT), ("blue", NEIGHBOR), ("green", FAR), ("green", TWIN))


def draw_mask(*boxes, shape=SHAPE):
    return (draw_rectangles(shape, *(("red", box) for box in boxes))[..., 0] > 128) * np.uint8(255)


def compute_iou(mask, expected):
    return ((mask > 128) & (expected > 128)).sum() / ((mask > 128) | (expected > 128)).sum()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"box": (1, 2, 3)}, "four numbers"),
        ({"box": "1,2,3,4"}, "four numbers"),
        ({"box": (0, 0, float("nan"), 4)}, "four numbers"),
        ({"box": (50, 50, 20, 30)}, "not a width and height"),
        ({"box": (0, 0, 1.0, 1.0)}, "fractions of the image"),
        ({"points": [(1, 2), (3,)]}, r"points must be a list of \(x, y\)"),
        ({"points": (1, 2, 3, 4)}, "points must be a list"),
        ({"exclude": {"x": 1}}, "exclude must be a list"),
        ({"exclude": [[True, False]]}, "exclude must be a list"),
        ({"points": (1, 2), "exclude": [(1, 2)]}, "both on the object and excluded"),
        ({"phrase": "  "}, "a few words"),
        ({"phrase": ["car"]}, "a few words"),
    ],
)
def test_prompt_invalid_argument_raises(arguments, message):
    with pytest.raises(WigsegError, match=message):
        Prompt(**arguments)


def test_prompt_equivalent_arguments_are_equal():
    prompt = Prompt((1, 2, 30, 40), [(5, 6)], phrase="red car")
    assert {prompt} == {Prompt(np.array([1.0, 2, 30, 40]), (5, 6), [], " red\tcar ")}
    assert prompt and not Prompt(points=[], exclude=np.zeros((0, 2)))


@pytest.mark.parametrize(
    "prompt",
    [Prompt((0, 0, 1501, 600)), Prompt((-1, 0, 9, 9)), Prompt(points=(5, 600)), Prompt(exclude=(1500, 5))],
)
def test_selection_out_of_bounds_prompt_raises_before_inference(prompt):
    selector = build_fake_selector(draw_mask(LEFT))
    for method_name in ("mask", "preview"):
        with pytest.raises(WigsegError, match="outside the image, which is 1500 wide and 600 high"):
            getattr(selector.open(IMAGE), method_name)(prompt)
    assert not selector.segmenter.calls and not selector.sam.windows


@pytest.mark.parametrize(
    ("prompt", "expected_boxes"),
    [
        (Prompt(FAR), [FAR]),
        (Prompt(LEFT), [LEFT]),
        (Prompt(points=(600, 300)), [NEIGHBOR]),
        (Prompt(points=[(600, 300), (1000, 200)]), [NEIGHBOR, FAR]),
        (Prompt(FAR, points=(600, 300)), [NEIGHBOR, FAR]),
        (Prompt(exclude=(600, 300)), [LEFT]),
        (Prompt(exclude=(200, 300)), [NEIGHBOR]),
        (Prompt(exclude=(1499, 599)), [LEFT, NEIGHBOR]),
        (Prompt(phrase="blue box"), [NEIGHBOR]),
        (Prompt(phrase="green box"), [FAR, TWIN]),
        (Prompt(phrase="green box", points=(1400, 100)), [TWIN]),
        (Prompt(phrase="green box", exclude=(1400, 100)), [FAR]),
        (Prompt((800, 0, 1250, 600), phrase="green box"), [FAR]),
    ],
    ids=repr,
)
def test_selection_prompt_selects_only_expected_objects(prompt, expected_boxes):
    selection = build_fake_selector(draw_mask(LEFT, NEIGHBOR)).open(IMAGE)
    mask, preview = selection.mask(prompt), selection.preview(prompt)
    assert (
        mask.shape == SHAPE
        and mask.dtype == np.uint8
        and compute_iou(mask, draw_mask(*expected_boxes)) > 0.96
    )
    assert not mask[compute_distance_to(draw_mask(*expected_boxes) > 0) > 16].any()
    assert preview.shape == (410, 1024) and preview.mean() == pytest.approx(mask.mean(), rel=0.03)


def test_selection_unmatched_phrase_gives_empty_mask_and_warning():
    prompt = Prompt(phrase="yellow box")
    mask = build_fake_selector(draw_mask(LEFT)).open(IMAGE).mask(prompt)
    assert mask.shape == SHAPE and not mask.any()
    assert (
        "nothing matches 'yellow box'" in prompt.get_empty_mask_warning(mask)
        and prompt.get_empty_mask_warning(mask + 1) is None
    )


def draw_mask_with_hair(*boxes):
    """A soft edge and a strand of hair, on the left of LEFT, which no coarse mask has."""
    automatic_mask = draw_mask(*boxes)
    automatic_mask[100:500, 94:100], automatic_mask[300:303, 88:100] = 90, 255
    return automatic_mask


@pytest.mark.parametrize("prompt", [Prompt(LEFT), Prompt(points=(300, 300)), Prompt(exclude=(1000, 200))])
def test_selection_salient_object_keeps_automatic_mask(prompt):
    selector = build_fake_selector(draw_mask_with_hair(LEFT, FAR))
    assert np.array_equal(selector.open(IMAGE).mask(prompt), draw_mask_with_hair(LEFT))
    assert "refine" not in selector.segmenter.calls


def test_selection_excluded_neighbor_changes_only_adjacent_boundary():
    mask = (
        build_fake_selector(draw_mask_with_hair(LEFT, (500, 190, 620, 504)))
        .open(IMAGE)
        .mask(Prompt(exclude=(600, 300)))
    )
    assert np.array_equal(mask[:, :440], draw_mask_with_hair(LEFT)[:, :440]) and not mask[:, 520:].any()


@pytest.mark.parametrize("prompt", [Prompt(LEFT), Prompt(phrase="red box"), Prompt(exclude=(600, 300))])
def test_selection_removes_low_confidence_objects(prompt):
    automatic_mask = draw_mask_with_hair(LEFT) + draw_mask(NEIGHBOR) // 3 + draw_mask(FAR) // 25
    mask = build_fake_selector(automatic_mask).open(IMAGE).mask(prompt)
    assert np.array_equal(mask[:, :440], automatic_mask[:, :440]) and not mask[:, 510:].any()


def test_selection_embeds_once_and_result_depends_only_on_prompt():
    selector = build_fake_selector(draw_mask(LEFT, NEIGHBOR))
    selection = selector.open(IMAGE)
    prompts = [Prompt(points=[(300, 300), (1000, 200)][:count], exclude=(600, 300)) for count in (0, 1, 2)]
    masks = [selection.mask(prompt) for prompt in prompts]
    assert len(selector.sam.windows) == 1 and selector.segmenter.calls.count("encode_context") == 1
    for prompt, mask in zip(prompts, masks, strict=True):
        selection.mask(prompt).fill(7), selection.preview(prompt).fill(7)
        assert np.array_equal(selection.mask(prompt), mask)
        assert np.array_equal(selector.open(IMAGE).mask(prompt), mask)


def test_selection_frees_image_without_garbage_collection():
    selection = build_fake_selector(draw_mask(LEFT)).open(IMAGE.copy())
    selection.mask(Prompt(phrase="green box", exclude=(1400, 100)))
    pixels = weakref.ref(selection.image.rgb)
    gc.disable()
    del selection
    is_freed = pixels() is None
    gc.enable()
    assert is_freed


def test_selection_small_box_in_large_image_uses_window():
    shape, small_box = (2160, 3840), (3001, 1003, 3060, 1050)
    selector = build_fake_selector(np.zeros(shape, np.uint8))
    mask = selector.open(draw_rectangles(shape, ("red", small_box))).mask(Prompt(small_box))
    (x0, _, x1, _), *others = selector.sam.windows
    assert x1 - x0 == 960 and not others and compute_iou(mask, draw_mask(small_box, shape=shape)) > 0.85


@given(st.tuples(st.integers(1, 9000), st.integers(1, 9000)), st.data())
def test_compute_sam_window_contains_box_and_lies_in_image(shape, data):
    x0, y0 = (data.draw(st.integers(0, length - 1)) for length in shape[::-1])
    x1, y1 = data.draw(st.integers(x0 + 1, shape[1])), data.draw(st.integers(y0 + 1, shape[0]))
    left, top, right, bottom = compute_sam_window((x0, y0, x1, y1), shape, 512)
    assert 0 <= left <= x0 < x1 <= right <= shape[1] and 0 <= top <= y0 < y1 <= bottom <= shape[0]


@given(st.lists(st.tuples(st.integers(0, 149), st.integers(0, 59), st.booleans()), min_size=1, max_size=4))
def test_selection_excluded_points_take_precedence(clicks):
    exclude = {(x, y) for x, y, is_positive in clicks if not is_positive}
    prompt = Prompt(points=[(x, y) for x, y, _ in clicks if (x, y) not in exclude], exclude=list(exclude))
    mask = (
        build_fake_selector(draw_mask(LEFT, NEIGHBOR)[::10, ::10].copy())
        .open(IMAGE[::10, ::10].copy())
        .mask(prompt)
    )
    assert all(mask[y, x] <= 128 for x, y in exclude)
    assert exclude or all(mask[y, x] > 128 for x, y, _ in clicks)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3000), (3000, 1)])
def test_selection_point_works_for_extreme_shapes(shape):
    selection = build_fake_selector(np.zeros(shape, np.uint8)).open(draw_rectangles(shape))
    corner = (shape[1] - 0.01, shape[0] - 0.01) if shape != (1, 1) else (0, 0)
    assert selection.mask(Prompt(points=corner)).all()


@pytest.mark.parametrize("argument", ["points", "exclude"])
def test_prompt_fractional_point_raises(argument):
    for point in ((0.5, 0.5), (1, 0.25)):
        with pytest.raises(WigsegError, match="fractions"):
            Prompt(**{argument: [(30, 40), point]})
    assert Prompt(**{argument: [(0, 0), (1, 1), (0.5, 20)]})


def test_selection_never_selects_transparent_pixels():
    image = np.dstack([IMAGE, 255 - draw_mask((0, 0, 1500, 300))])
    mask = build_fake_selector(draw_mask(LEFT)).open(image).mask(Prompt(points=[(300, 400), (300, 50)]))
    assert not mask[:300].any() and mask[310:490, 110:490].all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--point", "0.5,0.5"], "fractions"),
        (["--describe"], "--describe needs --vocabulary"),
        (["--vocabulary", "v", "--point", "1,2"], "--vocabulary needs --phrase or --describe"),
        (["--box", "1,1,5,5", "--box", "2,2,6,6"], "one --box"),
        *(
            (flags, 'pip install ".[select]"')
            for flags in (["--box=1,1,5,5"], ["--point=1,2"], ["--exclude=1,2"], ["--phrase=car"])
        ),
    ],
)
def test_predict_command_invalid_prompt_flags_report_cause(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    assert (
        run_cli("predict", save_image(tmp_path / "a.png", IMAGE[:9, :9]), "-o", tmp_path / "out", *flags) == 1
    )
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_prompt_with_input_mask_raises(tmp_path, capsys):
    message = "mask cannot be combined with box"
    with pytest.raises(WigsegError, match=message):
        Prompt(LEFT).reject_input_mask(np.zeros(SHAPE, np.uint8))
    path = save_image(tmp_path / "a.png", IMAGE[:9, :9])
    assert run_cli("predict", path, "-o", tmp_path / "out", "--mask", path, "--point", "1,2") == 1
    assert message in capsys.readouterr().err
