"""The networks against their libraries, GIPCOL from the table to the phrase, and the real weights."""

import json
import os
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image

from tests.helpers import run_cli, save_image
from tests.selection_helpers import COLORS, build_fake_selector, draw_rectangles, write_tiny_networks
from wigseg import Predictor, WigsegError
from wigseg.checkpoints import hub
from wigseg.selection import Prompt, pretrained
from wigseg.selection.clip import Clip
from wigseg.selection.detector import Detector
from wigseg.selection.pretrained import NetworkRuntime
from wigseg.selection.sam import Sam
from wigseg.selection.vocabulary import Vocabulary

NOISE = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
SHAPES = {"wide bar": (60, 16), "post": (16, 60), "tile": (40, 40)}
TRAINING_OPTIONS = [
    "--cfg-options",
    "train_cfg.steps=300",
    "train_cfg.prefix_rate=0.01",
    "train_cfg.graph_rate=0.02",
]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return NetworkRuntime(
        torch.device("cpu"), encoder_dir=write_tiny_networks(tmp_path_factory.mktemp("networks"))
    )


@pytest.fixture(scope="module")
def gipcol_root(runtime, tmp_path_factory):
    """A dataset of three shapes in three colors, with the vocabulary that was trained on it."""
    root, rows = tmp_path_factory.mktemp("gipcol_root"), ["photo,attribute,object"]
    for color in COLORS:
        for name, (width, height) in SHAPES.items():
            for index in range(6):
                image = draw_rectangles((80, 80), (color, (index, 5, width + 2 * index, 5 + height)))
                save_image(root / f"images/{len(rows)}.png", image)
                save_image(root / f"masks/{len(rows)}.png", image[..., 0] != 128)
                rows.append(f"{len(rows)},{color},{name}")
    (root / "labels.csv").write_text("\n".join(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WIGSEG_ENCODER_DIR", str(runtime.encoder_dir))
        assert run_cli("train", "gipcol", "--data", root, "--work-dir", root / "run", *TRAINING_OPTIONS) == 0
    return root


@pytest.fixture
def tiny_encoder_dir(runtime, monkeypatch):
    monkeypatch.setenv("WIGSEG_ENCODER_DIR", str(runtime.encoder_dir))


def test_sam_matches_transformers(runtime):
    sam = Sam(runtime)
    embedding = sam.encode_window(NOISE, (44, 0, 300, 128))
    actual = sam.predict_masks(embedding, Prompt((64, 10, 244, 100), [(144, 50)], [(84, 20)]), multimask=True)
    expected = sam.network(
        runtime.preprocess_image(NOISE[:128, 44:], 128, pretrained.IMAGENET_STATISTICS),
        input_points=torch.tensor([[[[50.0, 50], [20, 20]]]]),
        input_labels=torch.tensor([[[1, 0]]]),
        input_boxes=torch.tensor([[[10.0, 10, 100, 100]]]),
    ).pred_masks[0, 0]
    assert np.allclose(actual.logits, expected, atol=1e-4 * expected.std().item())
    moved = sam.predict_masks(embedding, Prompt((64, 10, 244, 100), [(84, 20)], [(144, 50)]), multimask=True)
    assert not np.allclose(moved.logits, expected, atol=1e-4 * expected.std().item())


def test_detector_matches_transformers(runtime):
    from transformers import OwlViTImageProcessor

    detector = Detector(runtime)
    ids = [detector.tokenizer(text, return_tensors="pt").input_ids for text in ("cat", "a photo of a cat.")]
    processor = OwlViTImageProcessor(size={"height": 128, "width": 128})
    pixels = processor(NOISE, return_tensors="pt").pixel_values
    outputs = [detector.network(text, pixels) for text in ids]
    scores = ((outputs[0].logits + outputs[1].logits) / 2).sigmoid().ravel()
    x, y, width, height = outputs[0].pred_boxes[0, scores.argmax()].numpy() * [300, 200, 300, 200]
    box = np.clip([x - width / 2, y - height / 2, x + width / 2, y + height / 2], 0, [300, 200, 300, 200])
    best = detector.detect_objects(detector.encode_image(NOISE), "cat")[0]
    assert best.score == pytest.approx(scores.max().item(), abs=1e-4) and np.allclose(
        best.box, box, atol=0.01
    )
    with pytest.raises(WigsegError, match="too long"):
        detector.encode_phrase("a cat " * 20)


def test_encode_tokens_matches_open_clip(runtime):
    clip, sentence = Clip(runtime), "a photo of suede boots"
    expected = clip.network.encode_text(clip.tokenizer([sentence]), normalize=True)
    assert torch.allclose(clip.encode_tokens(clip.embed_tokens(sentence)[None]), expected, atol=1e-5)


def test_sam_missing_or_corrupt_files_raise(runtime, tmp_path):
    invalid_runtime = NetworkRuntime(runtime.device, encoder_dir=tmp_path)
    with pytest.raises(WigsegError, match=r"must hold config.json, model.safetensors from https://hugging"):
        Sam(invalid_runtime)
    weights = shutil.copytree(runtime.encoder_dir / hub.SAM.name, tmp_path / hub.SAM.name)
    weights /= "model.safetensors"
    for content in (weights.read_bytes()[:999], safetensors.numpy.save({"other": np.zeros(1)})):
        weights.write_bytes(content)
        with pytest.raises(WigsegError, match="truncated, or not the files of"):
            Sam(invalid_runtime)


def test_gipcol_commands_learn_pairs_and_exclude_training_images(
    gipcol_root, tiny_encoder_dir, tmp_path, capsys
):
    file, path_options = (
        gipcol_root / "run/vocabulary.safetensors",
        ["--data", gipcol_root, "--work-dir", gipcol_root / "run"],
    )
    vocabulary = Vocabulary.load(file)
    assert vocabulary.seen.sum() == 7 and vocabulary.seen.any(0).all() and vocabulary.seen.any(1).all()
    assert run_cli("test", "gipcol", file, *path_options, "--json", tmp_path / "scores.json") == 0
    scores, output = json.loads((tmp_path / "scores.json").read_text())["scores"], capsys.readouterr().out
    assert scores["seen"] > 0.9 and f"AUC {scores['auc']:.4f}" in output
    assert f"{42 - len(vocabulary.photos)} objects of seen pairs" in output

    before = file.read_bytes()
    assert run_cli("train", "gipcol", *path_options) == 1 and file.read_bytes() == before
    assert run_cli("train", "gipcol", "--data", gipcol_root, "--cfg-options", "train_cfg.step=3") == 1
    assert "step is missing or unknown" in capsys.readouterr().err


def test_selection_with_vocabulary_matches_phrase_and_describes(gipcol_root, runtime):
    vocabulary = Vocabulary.load(gipcol_root / "run/vocabulary.safetensors")
    (row, column), (other_row, other_column) = np.argwhere(vocabulary.seen)[[0, -1]]
    color, name = vocabulary.attributes[row], vocabulary.objects[column]
    other_color, other_name = vocabulary.attributes[other_row], vocabulary.objects[other_column]
    (width, height), (other_width, other_height) = SHAPES[name], SHAPES[other_name]
    boxes = (5, 5, 7 + width, 5 + height), (100, 5, 102 + other_width, 5 + other_height)
    image = draw_rectangles((80, 200), (color, boxes[0]), (other_color, boxes[1]))
    selector = build_fake_selector(np.zeros((80, 200), np.uint8))
    selector.vocabulary, selector.runtime = vocabulary, runtime
    selection = selector.open(image)
    for phrase, pair in (
        (f"{color} {name}".upper(), (color, name)),
        (other_name, (other_color, other_name)),
    ):
        mask = selection.mask(Prompt(phrase=phrase))
        assert np.array_equal(mask > 128, (image == COLORS[pair[0]]).all(2))
        assert selection.describe(mask)[:2] == pair
    assert not selection.mask(Prompt(phrase=f"{other_color} {name}")).any()
    selector.segmenter.automatic_mask = (image == COLORS[color]).all(2) * np.uint8(255)
    selector.detector.detect_objects = lambda *_: []  # As for a label that the detector does not know.
    assert np.array_equal(selector.open(image).mask(Prompt(phrase=name)), selector.segmenter.automatic_mask)
    outlier = np.where(selector.segmenter.automatic_mask[..., None], np.uint8([255, 255, 0]), image)
    assert not any(selector.open(outlier).mask(Prompt(phrase=word)).any() for word in SHAPES)
    assert selection.describe(np.zeros((80, 200), np.uint8)) is None
    with pytest.raises(WigsegError, match=r"no 'red tiel'.*closest are 'red tile'"):
        selection.mask(Prompt(phrase="red tiel"))


def test_predict_command_with_prompt_matches_python_api(
    gipcol_root, first_release, tiny_encoder_dir, tmp_path, capsys
):
    vocabulary, checkpoint = gipcol_root / "run/vocabulary.safetensors", "weights.safetensors"
    exif = Image.Exif()
    exif[0x0112] = 6
    image = save_image(tmp_path / "in/a.jpg", NOISE, exif=exif)  # 200×300 when oriented.
    save_image(tmp_path / "in/small.png", NOISE[:50])
    flags = ["--box", "20,30,180,290", "--point", "99,250", "--vocabulary", vocabulary, "--describe"]
    assert (
        run_cli("predict", tmp_path / "in", "-o", tmp_path / "out", "--checkpoint", checkpoint, *flags) == 1
    )
    assert "small.png: The box 20,30,180,290 reaches outside" in capsys.readouterr().err
    predictor = Predictor(checkpoint, vocabulary=vocabulary)
    mask = predictor(image, box=(20, 30, 180, 290), points=[(99, 250)])
    assert mask.shape == (300, 200) and mask.any()
    assert np.array_equal(Image.open(tmp_path / "out/a.png"), mask)
    assert not np.array_equal(
        predictor(image, box=(20, 30, 180, 290), points=(99, 250), coarse_only=True), mask
    )
    written = json.loads((tmp_path / "out/a.json").read_text())
    assert predictor.selector.open(image).describe(mask)._asdict().items() <= written.items()


def test_vocabulary_load_invalid_file_raises(gipcol_root, tmp_path):
    file = gipcol_root / "run/vocabulary.safetensors"
    with safetensors.safe_open(file, "np") as opened:
        metadata, arrays = (
            json.loads(opened.metadata()["wigseg-vocabulary"]),
            safetensors.numpy.load_file(file),
        )

    def encode_vocabulary(**changes):
        return safetensors.numpy.save(arrays, {"wigseg-vocabulary": json.dumps(metadata | changes)})

    torch.save(metadata, tmp_path / "pickle")
    for content, message in (
        (encode_vocabulary(format_version=2), "has format 2"),
        (encode_vocabulary(objects=["one"]), "corrupt"),
        (encode_vocabulary(temperature="hot"), "corrupt"),
        (file.read_bytes()[:-9], "corrupt"),
        (safetensors.numpy.save(arrays), "not a vocabulary"),
        ((tmp_path / "pickle").read_bytes(), "not a vocabulary"),
    ):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(WigsegError, match=message):
            Vocabulary.load(tmp_path / "file")
    with pytest.raises(WigsegError, match="other CLIP weights"):
        Vocabulary.load(file).validate_clip_hash("another")


def test_pretrained_networks_separate_astronaut_from_shuttle():
    from skimage.data import astronaut

    for source in (hub.SAM, hub.DETECTOR):
        cached = huggingface_hub.try_to_load_from_cache(
            source.repository, "model.safetensors", None, source.revision
        )
        if not cached and not os.environ.get("WIGSEG_TEST_DOWNLOADS"):
            pytest.skip(f"{source.name} is not in the cache; WIGSEG_TEST_DOWNLOADS=1 fetches it")
    selection = Predictor(model="lite").selector.open(astronaut())
    face, suit, shuttle, wall = (110, 225), (330, 200), (170, 410), (40, 330)
    for prompt, inside, outside in (
        (Prompt((355, 0, 470, 290)), [shuttle], [face, suit, wall]),
        (Prompt(points=[face[::-1], suit[::-1]]), [face, suit], [shuttle, wall]),
        (Prompt(phrase="human face"), [face], [suit, shuttle, wall]),
        (Prompt(phrase="rocket"), [shuttle], [face, suit, wall]),
    ):
        mask = selection.mask(prompt)
        assert all(mask[index] > 128 for index in inside) and not any(
            mask[index] > 128 for index in outside
        ), prompt
    assert not selection.mask(Prompt(phrase="zebra")).any()
