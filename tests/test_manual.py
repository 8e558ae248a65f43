"""The manual's examples run, page by page and in order, and its links resolve."""

import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.helpers import ROOT, make_scene, save_image, write_samples
from tests.manual_runner import PageRunner, list_examples
from tests.selection_helpers import write_tiny_networks
from tests.video_helpers import FRAMES, TIMES_MS, write_clip

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]
TINY_MODEL = "weights.safetensors"  # From format_1.zip: a trained model with 20,000 parameters.
SMALL_MODEL = (
    "model.view_size=64 model.context.backbone.name=test_resnet model.context.backbone.pretrained=False "
    "model.detail.backbone.out_indices=[0,1,2]"
)
SHORT_RUN = (
    "model.view_size=64 crop_size=32 crops_per_photo=1 train_cfg.max_epochs=1 train_cfg.val_interval=1 "
    "optim_wrapper.optimizer.type=AdamW train_dataloader.num_workers=0 val_dataloader.num_workers=0 "
    "test_dataloader.num_workers=0"
)

# (pattern, replacement), applied in order to every command and snippet.
OVERRIDES = [
    # The default model downloads its encoder.
    (r"^(?!.*--(model|checkpoint))(.*?wigseg (predict|explain|serve))", rf"\2 --checkpoint {TINY_MODEL}"),
    (r"Predictor\((?!model)", f"Predictor({TINY_MODEL!r}, "),
    (r"^wigseg (train|test) finetune\b", r"wigseg \1 finetune_lite --work-dir work_dirs/finetune"),
    # Small models and short runs.
    (r"^(wigseg|python) \S+ \S*(wignet_grafting|my_config).*", rf"\g<0> --cfg-options {SMALL_MODEL}"),
    (r"^.*(train|test)\S* \S*(wignet_grafting|my_config|finetune).*", rf"\g<0> --cfg-options {SHORT_RUN}"),
    (r"^wigseg profile upernet.*", r"\g<0> --cfg-options model.decode_head.channels=8"),
    (r"profile wigseg://lite", f"profile {TINY_MODEL}"),
    (r"^wigseg train finetune.*", r"\g<0> train_dataloader.dataset.repeat=1"),
    (r"^wigseg train gipcol.*", r"\g<0> --cfg-options train_cfg.steps=2"),
    (r"^wigseg profile.*", r"\g<0> --repeats 1"),
    (r"^wigseg evaluate.*", r"\g<0> --workers 1"),
    (r"^wigseg generate.*", r"\g<0> --count 2 --size 64x48"),
    (r"--type png pdf", "--type pdf"),
    # Sizes and coordinates for inputs of 160×120 pixels.
    (r"--sizes( \d+x\d+)+", "--sizes 32x32"),
    (r"977, 1531", "37, 53"),
    (r"410, ?220, ?\d+, ?\d+", "10,10,100,80"),
    (r"900, ?1200|1335, ?1725", "60,60"),
    (r"1500, ?900", "90,20"),
    # Paths and hosts.
    (r"/datasets", "data"),
    (r"wigseg serve", "wigseg serve --port 0"),
    (r"studio:7000", "127.0.0.1:7000"),
]

# An example that starts with one of these patterns does not run, but its arguments are still parsed.
EXCLUSIONS = {
    r"pip |make |source |docker |\.ci/": "installs packages",
    r"wigseg download": "downloads hundreds of megabytes",
    r"torchrun": "starts four processes",
    r'wigseg .*\.onnx|# python cutout\.py|(?s:.*)\.onnx"': "the ONNX tests share one export to run these",
    r"python -m benchmarks": "needs public datasets and minutes of CPU time",
    r"wigseg .* --data lineups": "reads a dataset that a benchmark writes",
    r"python -m wigseg\.timm_models": "needs a checkout of timm, and ImageNet",
    r"wigseg train (?!finetune|wignet_grafting|my_config|gipcol)": "a recipe needs DUTS and hub downloads",
    r"wigseg export .*work_dirs/(shipped|small|lite|matting|large)": "needs a recipe's checkpoint",
    r"wigseg test pgnet_uhrsd": "needs the authors' checkpoint; test_pgnet.py runs it with random weights",
    r"wigseg test .*wigseg://shipped": "downloads the default model's encoder",
}

IMAGES = [
    *("image.jpg", "shoe.jpg", "street.jpg", "osprey.jpg", "frames/1.jpg", "frames/2.jpg"),
    *(f"{name}/0.jpg" for name in ("products", "holiday", "showroom", "new", "my-images", "data/textures")),
]
DATASETS = ["my-dataset", "shop", "DUTS-TR", "MASKS"] + [
    f"data/{name}" for name in ("UHRSD-TR", "UHRSD-TE", "DUTS-TR", "DUTS-TE", "ECSSD", "portraits")
]
PREDICTIONS = {
    "PREDICTIONS": "MASKS",
    **{
        f"results/{method}/{name}": f"data/{name}"
        for method in ("ours", "pgnet")
        for name in ("DUTS-TE", "ECSSD")
    },
}


def write_inputs(directory):
    """Write every file that the examples read."""
    zipfile.ZipFile(ROOT / "tests/format_1.zip").extract(TINY_MODEL, directory)
    image, mask = make_scene()
    for name in IMAGES:
        save_image(directory / name, image)
    save_image(directory / "sketch.png", mask[::4, ::4])
    tifffile.imwrite(directory / "scan.tif", image * np.uint16(257))
    save_image(directory / "sticker.gif", image, append_images=[Image.fromarray(image[::-1])], duration=100)
    for name in ("clip.mp4", "street.mp4"):
        write_clip(directory / name, FRAMES[:3], TIMES_MS[:3])
    for name in DATASETS:
        write_samples(directory / name / "images", directory / name / "masks", 12 if name == "shop" else 3)
    for name, dataset in PREDICTIONS.items():
        shutil.copytree(directory / dataset / "masks", directory / name)
    for split in ("train", "val", "test"):
        write_samples(directory / "pairs" / split, directory / "pairs" / split, 2)
    labels = [f"{attribute},{name}" for attribute in ("suede", "striped") for name in ("boots", "skirt")]
    rows = [f"{index}.jpg,{label}" for index, label in enumerate(labels * 3)]
    (directory / "shop/labels.csv").write_text("\n".join(["photo,attribute,object", *rows]))
    return directory


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    return write_tiny_networks(tmp_path_factory.mktemp("networks"))


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if list_examples(page)], ids=get_page_name)
def test_page_examples_run_in_order(page, input_directory, encoder_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "page"))
    monkeypatch.setenv("WIGSEG_ENCODER_DIR", str(encoder_directory))
    runner = PageRunner(OVERRIDES, EXCLUSIONS)
    for example in list_examples(page):
        print(example.source)  # On failure, the captured output ends with the failing example.
        runner.run_example(example)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_page_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / Path(path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
