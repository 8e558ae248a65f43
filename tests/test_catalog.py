"""The catalog options, the confidence and the report, through the command, Python and HTTP."""

import csv
import json
import os
from base64 import b64decode
from html.parser import HTMLParser
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote

import cv2
import numpy as np
import pytest
import requests
from PIL import Image
from PIL.ExifTags import Base as Tag

from tests.helpers import make_scene, run_cli, save_image
from tests.serve_helpers import decode_image, run_server
from wigseg import Predictor
from wigseg.io.provenance import read_provenance
from wigseg.jobs import batch
from wigseg.rendering.confidence import DOUBTFUL_THRESHOLD

DISC = cv2.circle(np.zeros((96, 128), np.uint8), (64, 48), 30, 255, -1)
MASKS = {"good.png": DISC, "=1+1 <b>&\"#'.png": DISC // 255 * 150, "blank.png": 0 * DISC}
GOOD, DOUBTFUL, EMPTY = MASKS


@pytest.fixture(scope="module")
def predictor(trained_work_dir):
    return Predictor(trained_work_dir / "best.pth")


@pytest.fixture
def predict(predictor, tmp_path, monkeypatch):
    """Runs the command in a temporary directory, without loading the model again."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("wigseg.cli.predict.build_predictor", lambda arguments: predictor)
    return lambda *arguments: run_cli("predict", *arguments)


@pytest.fixture
def predict_masks(predict, monkeypatch):
    """Runs the command on `MASKS` and a corrupt file, with each image as its own mask."""
    for name, mask in MASKS.items():
        save_image(Path(name), mask)
    Path("corrupt.png").write_text("no image")
    write_output = batch.Batch._write_output

    def write_image_as_mask(self, job, job_input, mask, description):
        return write_output(self, job, job_input, job_input.image.rgb[..., 0].copy(), description)

    monkeypatch.setattr(batch.Batch, "_write_output", write_image_as_mask)
    return lambda *arguments: predict(*MASKS, "corrupt.png", "-o", "out", *arguments)


class SheetParser(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def list_values(self, tag, name):
        return [attributes.get(name) for element_tag, attributes in self.elements if element_tag == tag]


def test_command_python_and_http_give_same_canvas_and_confidence(predictor, predict):
    exif = Image.Exif()
    exif[Tag.Artist] = "Ada"
    path = save_image(Path("x.png"), make_scene(seed=77)[0], exif=exif)
    options = {"size": "300x200", "shadow": "drop", "keep": "largest", "background": "white"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert predict(path, "-o", "y.png", *flags, "--keep-metadata") == 0
    expected = predictor.cutout(path, **options, keep_metadata=True)
    expected.save("saved.jpg", **expected.info)
    with run_server(predictor, megapixels=1) as url:
        response, too_large = (
            requests.post(f"{url}/api/remove", data, files={"file": path.read_bytes()})
            for data in (options | {"keep_metadata": "true"}, {"size": "2000x2000"})
        )
    assert expected.size == (300, 200) and too_large.status_code == 413
    assert np.array_equal(Image.open("y.png"), expected)
    assert np.array_equal(decode_image(response.content), expected)
    assert all(
        Image.open(x).getexif()[Tag.Artist] == "Ada"
        for x in ("y.png", "saved.jpg", BytesIO(response.content))
    )
    confidences = float(response.headers["Wigseg-Confidence"]), read_provenance(Path("y.png")).confidence
    assert confidences == (expected.info["confidence"],) * 2


@pytest.mark.parametrize("flag", ["--size=50x50", "--shadow=drop", "--keep=largest"])
def test_predict_other_catalog_option_replaces_result_only_with_overwrite(predict, flag):
    arguments = save_image(Path("x.png"), make_scene(seed=77)[0]), "-o", "y.png", "--format=cutout"
    assert predict(*arguments) == 0
    assert [predict(*arguments, flag, *x) for x in ([], ["--skip-existing"], ["--overwrite"], [])] == [
        1,
        1,
        0,
        0,
    ]


def test_report_csv_has_worst_first_and_no_formula(predict_masks, capsys):
    assert predict_masks("--report", "report.csv") == 1
    assert capsys.readouterr().out.endswith("0 skipped, 1 failed; 1 doubtful, 1 empty\n")
    rows = list(csv.DictReader(Path("report.csv").read_text().splitlines()))
    assert [row["image"] for row in rows] == ["corrupt.png", EMPTY, f"'{DOUBTFUL}", GOOD]
    assert [row["flag"] for row in rows] == ["", "empty", "doubtful", ""] and not rows[0]["confidence"]
    empty, doubtful, good = (float(row["confidence"]) for row in rows[1:])
    assert 0 == empty < doubtful < DOUBTFUL_THRESHOLD < good <= 1


def test_report_json_lists_skipped_results_with_their_confidence(predict_masks, capsys):
    reports = []
    for _ in range(2):
        predict_masks("--report", "report.json", "--skip-existing")
        reports.append(json.loads(Path("report.json").read_text())["results"])
    assert capsys.readouterr().out.endswith("3 skipped, 1 failed; 1 doubtful, 1 empty\n")
    assert [row["status"] for row in reports[1]] == ["failed", "skipped", "skipped", "skipped"]
    first, second = ([(row["image"], row["output"], row["confidence"]) for row in rows] for rows in reports)
    assert first == second and first[2][:2] == (DOUBTFUL, os.path.join("out", DOUBTFUL))


def test_report_html_has_thumbnails_and_links_and_keeps_names_as_text(predict_masks):
    predict_masks()
    predict_masks("--report", "sheets/report.html", "--skip-existing")
    sheet = SheetParser(Path("sheets/report.html").read_text())
    assert sheet.list_values("figure", "class") == ["failed", "empty", "doubtful", ""]
    assert DOUBTFUL in sheet.texts and len(sheet.list_values("b", "")) == 4
    links = [Path("sheets", unquote(link)).resolve() for link in sheet.list_values("a", "href")]
    assert links == [Path("out", name).resolve() for name in (EMPTY, DOUBTFUL, GOOD)]
    thumbnails = [decode_image(b64decode(source.split(",")[1])) for source in sheet.list_values("img", "src")]
    assert len(thumbnails) == 6 and np.abs(thumbnails[-1][..., 0] - DISC.astype(int)).mean() < 3


def test_report_lists_missing_input_and_foreign_output(predict_masks, predict):
    save_image(Path("out", GOOD), DISC)
    predict(GOOD, "absent.png", "-o", "out", "--skip-existing", "--report", "report.json")
    missing, skipped = json.loads(Path("report.json").read_text())["results"]
    assert missing["status"] == "failed" and "absent.png" in missing["message"]
    assert (skipped["image"], skipped["status"], skipped["confidence"]) == (GOOD, "skipped", None)


@pytest.mark.parametrize(
    ("name", "message"), [("notes.txt", ".csv, .json or .html"), ("notes.csv", "exists")]
)
def test_report_invalid_path_fails_before_any_result(predict_masks, capsys, name, message):
    Path(name).write_text("prices")
    assert predict_masks("--report", name, "--overwrite") != 0
    assert message in capsys.readouterr().err and Path(name).read_text() == "prices"
    assert not Path("out").exists()
