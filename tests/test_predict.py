import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO, TextIOWrapper

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from tests.helpers import make_scene, run_cli, save_image
from wigseg import Predictor, WigsegError
from wigseg.io.images import DecodedImage, read_image
from wigseg.jobs.output_paths import plan_outputs
from wigseg.rendering.backgrounds import composite_over_background
from wigseg.rendering.cutout import create_cutout
from wigseg.rendering.matting import estimate_alpha_matte
from wigseg.runtime.matting import run_matting_network

IMAGE, MASK = make_scene(seed=77)


@pytest.fixture(scope="module")
def predictor(trained_work_dir):
    return Predictor(trained_work_dir / "best.pth")


@pytest.fixture
def predict(trained_work_dir):
    return lambda *arguments: run_cli("predict", *arguments, "--checkpoint", trained_work_dir / "best.pth")


def compute_mean_error(first, second):
    return np.abs(first / 255 - second / 255).mean()


def test_predictor_every_input_form_gives_same_mask(predictor, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(tmp_path / "x.png", np.rot90(IMAGE), exif=exif)
    expected, image = predictor(IMAGE), Image.open(path)
    assert expected.dtype == np.uint8 and compute_mean_error(expected, MASK) < 0.08
    sources = [
        path,
        str(path),
        image,
        IMAGE / 255,
        IMAGE.astype(np.uint16) * 257,
        np.dstack([IMAGE, MASK | 255]),
    ]
    sources += [path.read_bytes(), BytesIO(path.read_bytes())]
    for source in [*sources, IMAGE[::-1].copy()[::-1], np.asarray(Image.fromarray(IMAGE))]:
        assert np.array_equal(predictor(source), expected)
    assert image.size == IMAGE.shape[:2]  # The caller's image is not rotated.


@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (3000, 9)])
def test_predictor_extreme_size_keeps_shape(predictor, shape):
    assert predictor(np.zeros(shape, np.uint8)).shape == shape


@pytest.mark.parametrize("image", [IMAGE.transpose(2, 0, 1), IMAGE * 1.0, IMAGE.astype(int), IMAGE[:0], None])
def test_predictor_invalid_image_raises(predictor, image):
    with pytest.raises(WigsegError, match=r"image (must|is invalid)"):
        predictor(image)


def test_predictor_exported_weights_give_same_mask(predictor, trained_work_dir, tmp_path):
    assert run_cli("export", tmp_path / "w.safetensors", "--checkpoint", trained_work_dir / "best.pth") == 0
    state = torch.get_rng_state()
    assert compute_mean_error(Predictor(tmp_path / "w.safetensors")(IMAGE), predictor(IMAGE)) < 0.002
    assert torch.equal(torch.get_rng_state(), state)


def test_predict_command_mirrors_directory_tree_and_continues_after_error(
    predict, predictor, tmp_path, capsys
):
    for name in ("a.png", "sub/a.b #1.bmp", "sub/z.png"):
        save_image(tmp_path / "in" / name, IMAGE)
    (tmp_path / "in/sub/bad.jpg").write_text("not a image")
    assert predict(tmp_path / "in", tmp_path / "gone.jpg", "-o", tmp_path / "out") == 1
    captured = capsys.readouterr()
    assert "bad.jpg" in captured.err and "gone.jpg" in captured.err and "3 written" in captured.out
    assert np.array_equal(Image.open(tmp_path / "out/sub/a.b #1.png"), predictor(IMAGE))

    (tmp_path / "in/sub/bad.jpg").unlink()
    (tmp_path / "out/a.png").unlink()
    assert predict(tmp_path / "in", "-o", tmp_path / "out", "--skip-existing") == 0
    assert "1 written" in capsys.readouterr().out


def test_plan_outputs_colliding_names_get_unique_paths(tmp_path):
    for name in ("a/x.jpg", "a/X.png", "a/y.jpg", "b/y.jpg", "b/z.jpg"):
        save_image(tmp_path / name, IMAGE)
    jobs, errors, _ = plan_outputs([tmp_path / "a", tmp_path / "b", tmp_path / "b/z.jpg"], tmp_path / "out")
    targets = [job.target.relative_to(tmp_path / "out").as_posix() for job in jobs]
    assert targets == ["X.png.png", "x.jpg.png", "a/y.png", "b/y.png", "z.png"] and not errors


def test_predict_command_never_overwrites_input(predict, tmp_path):
    original = save_image(tmp_path / "in/x.png", IMAGE).read_bytes()
    save_image(tmp_path / "in/x.jpg", IMAGE)
    (tmp_path / "link").symlink_to(tmp_path / "in")
    for source, out in (("in/x.png", "in"), ("in/x.png", "link"), ("in/x.jpg", "in")):
        assert predict(tmp_path / source, "-o", tmp_path / out) == 1
    assert (tmp_path / "in/x.png").read_bytes() == original


def test_predict_command_keeps_ground_truth_in_default_output_directory(
    predict, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        save_image(tmp_path / f"images/{name}.jpg", IMAGE)
    label = save_image(tmp_path / "masks/a.png", IMAGE[..., 0]).read_bytes()
    (tmp_path / "masks/b.png").touch()
    assert predict("images") == 1
    captured = capsys.readouterr()
    assert "a.png" in captured.err and "2 written" in captured.out
    assert predict("images", "--skip-existing") == 0
    assert (tmp_path / "masks/a.png").read_bytes() == label


def test_plan_outputs_symlink_cycle_repeats_no_image(tmp_path):
    save_image(tmp_path / "in/sub/x.jpg", IMAGE)
    (tmp_path / "in/sub/up").symlink_to(tmp_path / "in")
    jobs, errors, _ = plan_outputs([tmp_path / "in"], tmp_path / "out")
    assert [job.target for job in jobs] == [tmp_path / "out/sub/x.png"] and not errors


def test_predict_command_ignores_earlier_results_as_inputs(predict, tmp_path):
    save_image(tmp_path / "x.jpg", IMAGE)
    for out in ("masks", "masks", "others"):
        assert predict(tmp_path, "-o", tmp_path / out) == 0
        assert [path.name for path in (tmp_path / out).rglob("*")] == ["x.png"]
        (tmp_path / "masks/.wigseg-0123.partial").write_text("from an interrupted run")
    assert predict(tmp_path / "others", "-o", tmp_path / "again") == 0  # An explicit input.


def test_predict_command_keeps_result_of_other_source(predict, tmp_path, capsys):
    first_source, second_source = (
        save_image(tmp_path / f"{seed}/IMG_1.jpg", make_scene(seed=seed)[0]) for seed in (1, 2)
    )
    out, result = ("-o", tmp_path / "out"), tmp_path / "out/IMG_1.png"
    assert predict(first_source, *out) == 0
    before = result.read_bytes()
    assert tmp_path.name.encode() not in before and b"IMG" not in before
    for arguments in (
        [second_source],
        [second_source, "--skip-existing"],
        [first_source, "--format", "cutout", "--skip-existing"],
    ):
        assert predict(*arguments, *out) == 1
        assert result.read_bytes() == before and "--overwrite" in capsys.readouterr().err
    assert predict(second_source, *out, "--overwrite") == 0 and result.read_bytes() != before


def test_predict_command_skip_existing_requires_same_model_and_options(trained_work_dir, tmp_path, capsys):
    def run_predict(*flags, checkpoint=trained_work_dir / "best.pth", image=tmp_path / "x.png"):
        status = run_cli(
            "predict", image, "-o", tmp_path / "out", "--skip-existing", "--checkpoint", checkpoint, *flags
        )
        return status, capsys.readouterr().out[:9]

    save_image(tmp_path / "x.png", IMAGE)
    other = torch.load(trained_work_dir / "best.pth")
    next(iter(other["state_dict"].values())).mul_(1.01)
    torch.save(other, tmp_path / "other.pth")
    assert run_predict() == (0, "1 written")
    assert run_predict(image=save_image(tmp_path / "moved/x.png", IMAGE)) == (0, "0 written")
    assert run_predict(checkpoint=tmp_path / "missing.pth") == (1, "")
    assert (
        run_predict(checkpoint=tmp_path / "other.pth")
        == run_predict()
        == run_predict("--crop")
        == (0, "1 written")
    )


def test_predict_command_reports_unsupported_files(predict, tmp_path, capsys):
    save_image(tmp_path / "in/a.jpg", IMAGE)
    for name in ("a.CR2", "b.dng", "c.xyz"):
        (tmp_path / "in" / name).write_text("data")
    assert predict(tmp_path / "in", "-o", tmp_path / "out") == 1
    captured = capsys.readouterr()
    assert all(name in captured.err for name in ("a.CR2", "b.dng", "c.xyz")) and "1 failed" in captured.out
    assert (tmp_path / "out/a.png").exists()


def test_predictor_transparent_pixels_affect_neither_mask_nor_output(predict, predictor, tmp_path):
    alpha = cv2.dilate(MASK, np.ones((9, 9), np.uint8))
    images = [
        np.dstack([np.where(alpha[..., None], IMAGE, fill), alpha]) for fill in (0, make_scene(seed=3)[0])
    ]
    masks = [predictor(image) for image in images]
    assert np.array_equal(*masks) and masks[0].any() and not masks[0][alpha == 0].any()
    assert (
        predict(save_image(tmp_path / "x.png", images[1]), "-o", tmp_path / "o.png", "--format", "overlay")
        == 0
    )
    assert not np.asarray(Image.open(tmp_path / "o.png"))[alpha == 0].any()


def test_predictor_concurrent_calls_match_sequential(predictor):
    images = [make_scene((90 + 10 * seed, 160), seed)[0] for seed in range(4)]
    calls = [(image, dense) for image in images for dense in (False, True)]
    sequential = [predictor(image, dense=dense) for image, dense in calls]
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(lambda call: predictor(call[0], dense=call[1]), calls * 3))
    assert all(map(np.array_equal, sequential * 3, concurrent))


def test_predict_command_pipe_and_file_match_cutout(predict, predictor, tmp_path, monkeypatch, capsysbinary):
    path, background_path = (
        save_image(tmp_path / "x.png", IMAGE, dpi=(300, 300)),
        save_image(tmp_path / "background_path.png", make_scene(seed=9)[0]),
    )
    flags = ["--background", background_path, "--crop", "10%"]
    expected = predictor.cutout(path.read_bytes(), background=Image.open(background_path), crop=0.1)
    assert expected.mode == "RGB" and expected.info["dpi"] == pytest.approx((300, 300), abs=0.01)
    monkeypatch.setattr(sys, "stdin", TextIOWrapper(BytesIO(path.read_bytes())))
    assert predict("-", "--type", "tiff", *flags) == 0
    piped = Image.open(BytesIO(capsysbinary.readouterr().out))
    assert piped.format == "TIFF" and np.array_equal(piped, expected)
    assert predict(path, "-o", tmp_path / "out.webp", "--quality", 100, *flags) == 0
    assert np.array_equal(Image.open(tmp_path / "out.webp"), expected)
    assert predict(path, "-o", tmp_path / "dir.jpg/", "--type", "png") == 1
    assert predict(path, "-o", f"{tmp_path}/dir.jpg/", "--type", "jpg", *flags) == 0
    assert Image.open(tmp_path / "dir.jpg/x.jpg").format == "JPEG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("x.png -o out.jpg --format cutout", "needs a background"),
        ("x.png -o out.bmp", "png, webp, jpeg and tiff"),
        ("x.png y.png -o out.png", "one image"),
        (". -o -", "one image"),
        ("- -o directory", "no name"),
        ("x.png -o x.png", "would replace the input"),
        ("x.png -o y.png --overwrite", "no unchanged result"),
        ("x.png --background whit", "background must be"),
        ("x.png --background beach.jpg", "beach.jpg: cannot be read"),
        ("x.png --crop=-3", "margin"),
        ("x.png y.png --mask y.png", "is one file, for 2 inputs"),
    ],
)
def test_predict_command_invalid_arguments_report_cause_and_write_nothing(
    predict, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    before = {
        path: path.read_bytes()
        for path in (save_image(tmp_path / name, IMAGE) for name in ("x.png", "y.png"))
    }
    assert predict(*arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_predict_command_input_mask_follows_exif_orientation(predict, predictor, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    coarse = cv2.resize(MASK * (np.arange(160) < np.nonzero(MASK)[1].mean()), (80, 60))
    save_image(tmp_path / "in/x.png", np.rot90(IMAGE), exif=exif)
    path = save_image(tmp_path / "coarse/x_mask.png", np.rot90(coarse))
    for mask in (path, path.parent):
        assert predict(tmp_path / "in", "--mask", mask, "-o", tmp_path / "out") == 0
        assert np.array_equal(Image.open(tmp_path / "out/x.png"), predictor(IMAGE, mask=coarse))
    with pytest.raises(WigsegError, match="quarter turn"):
        predictor(IMAGE, mask=path)


@pytest.mark.parametrize("size", [200, 2500])
def test_create_cutout_soft_edge_has_foreground_color(size):
    radius = np.hypot(*np.indices((size, size)) - size / 2) / size
    alpha = ((0.35 - radius) * 10).clip(0, 1)[..., None]
    image = (alpha * (220, 20, 20) + (1 - alpha) * (10, 200, 30)).round().astype(np.uint8)
    mask = (alpha[..., 0] * 255).round().astype(np.uint8)
    result = create_cutout(DecodedImage(image), mask)
    assert np.abs(result.rgb[mask > 0].astype(int) - (220, 20, 20)).max() <= 6
    assert not result.rgb[mask == 0].any() and np.array_equal(result.alpha, mask)
    on_blue = composite_over_background(result, (0, 0, 255, 255)).rgb
    assert np.abs(on_blue - (alpha * (220, 20, 20) + (1 - alpha) * (0, 0, 255))).max() <= 4


def test_predict_command_keeps_color_profile_and_alpha(predict, predictor, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    alpha = np.tile(np.resize(np.uint8([255, 0, 100]), 160), (120, 1))
    path = save_image(tmp_path / "x.png", np.dstack([IMAGE, alpha]), icc_profile=profile)
    mask = predictor(path)
    results = {}
    for name, flags in {
        "cutout": ["--format", "cutout"],
        "overlay": ["--format", "overlay"],
        "flat": ["--background", "#00f"],
    }.items():
        assert predict(path, "-o", tmp_path / name, *flags) == 0
        image = Image.open(shutil.copy(tmp_path / name / "x.png", tmp_path / f"{name}.png"))
        assert image.info["icc_profile"] == profile
        results[name] = np.asarray(image)
    cutout = results["cutout"]
    assert (
        np.array_equal(
            cutout[..., 3],
            (estimate_alpha_matte(read_image(path), mask, run_matting_network) / 255 * alpha).round(),
        )
        and not cutout[cutout[..., 3] == 0].any()
    )
    assert (results["flat"][alpha == 0] == (0, 0, 255)).all()
    assert np.array_equal(results["overlay"][..., 3], alpha)
    assert (results["overlay"][..., :3] != IMAGE).any(2)[mask > 128].all()
    assert predict(path, "-o", tmp_path / "no", "--format", "mask", "--background", "red") == 1
