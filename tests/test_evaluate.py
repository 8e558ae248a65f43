import csv
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.helpers import make_scene, run_cli, save_image, write_samples
from wigseg.evaluation import wide_tables
from wigseg.evaluation.comparison_grid import (
    draw_comparison_grid,
    find_max_disagreement_crop,
    select_max_disagreement_images,
)
from wigseg.evaluation.curves import draw_curves
from wigseg.evaluation.directories import plan_evaluations, run_evaluations
from wigseg.evaluation.scores import METRIC_KEYS, STANDARD_KEYS, score_image
from wigseg.evaluation.tables import ScoreRow
from wigseg.io.encoders import encode_png
from wigseg.io.provenance import Provenance, read_provenance
from wigseg.io.results import write_result

IMAGE, MASK = make_scene()
UNSAFE_NAME = "=1+1 <img src=x> a_b|&%"


@pytest.fixture
def root(tmp_path):
    for dataset in ("A", "B"):
        write_samples(tmp_path / "gt" / dataset / "images", tmp_path / "gt" / dataset / "masks", 3)
        for index in range(3):
            mask = make_scene(seed=index)[1]
            save_image(tmp_path / "exact" / dataset / f"{index}.png", mask)
            save_image(
                tmp_path / UNSAFE_NAME / dataset / f"{index}.png",
                cv2.blur(np.roll(mask, 3 + index, 0), (5, 5)),
            )
    return tmp_path


def test_evaluate_one_directory_writes_flat_json(root):
    assert run_cli("evaluate", root / "exact/A", root / "gt/A/masks", "--json", root / "s.json") == 0
    scores = json.loads((root / "s.json").read_text())
    assert list(scores) == list(STANDARD_KEYS)
    assert [scores[key] for key in ("MAE", "Sm", "BDE", "mBA")] == pytest.approx([0, 1, 0, 1])


@pytest.mark.parametrize(
    "foreground_value", [np.uint8(1), np.uint8(128), np.uint16(1), np.uint16(255), np.uint16(65535)]
)
def test_evaluate_binary_mask_scores_equally_for_any_foreground_value(tmp_path, foreground_value):
    save_image(tmp_path / "p/x.png", (MASK > 0) * foreground_value)
    save_image(tmp_path / "m/x.png", MASK)
    assert run_cli("evaluate", tmp_path / "p", tmp_path / "m", "--json", tmp_path / "s.json") == 0
    scores = json.loads((tmp_path / "s.json").read_text())
    assert [scores[key] for key in ("Sm", "BDE", "mBA")] == pytest.approx([1, 0, 1])


def test_evaluate_faint_wigseg_mask_is_not_binarized(tmp_path):
    write_result(tmp_path / "p/x.png", encode_png(MASK // 255), Provenance("a1", "mask"))
    save_image(tmp_path / "m/x.png", MASK)
    assert run_cli("evaluate", tmp_path / "p", tmp_path / "m", "--json", tmp_path / "s.json") == 0
    assert (
        json.loads((tmp_path / "s.json").read_text())["BDE"]
        == score_image(MASK // 255, MASK).values["BDE"]
        > 0
    )


def test_evaluate_missing_prediction_fails(root, capsys):
    (root / "exact/A/1.png").unlink()
    assert run_cli("evaluate", root / "exact/A", root / "gt/A/masks", "--json", root / "s.json") == 1
    assert "1.png: has no prediction" in capsys.readouterr().err and not (root / "s.json").exists()


def test_evaluate_methods_and_datasets_writes_every_format(root):
    formats = ("json", "csv", "markdown", "latex", "per-image", "html")
    flags = [part for output_format in formats for part in (f"--{output_format}", root / output_format)]
    assert run_cli("evaluate", root / "exact", root / UNSAFE_NAME, root / "gt", "--datasets", *flags) == 0
    text = {output_format: (root / output_format).read_text() for output_format in formats}

    results = json.loads(text["json"])["results"]
    assert [(row["dataset"], row["method"]) for row in results] == [
        (d, m) for d in "AB" for m in ("exact", UNSAFE_NAME)
    ]
    run_cli("evaluate", root / UNSAFE_NAME / "B", root / "gt/B", "--workers", 1, "--json", root / "one")
    assert results[3]["scores"] == json.loads((root / "one").read_text())

    table, per_image = (
        list(csv.DictReader(text[output_format].splitlines())) for output_format in ("csv", "per-image")
    )
    assert table[1]["method"] == "'" + UNSAFE_NAME
    assert float(table[1]["MAE"]) == pytest.approx(np.mean([float(row["MAE"]) for row in per_image[3:6]]))
    assert r"\<img src=x\> a\_b\|" in text["markdown"] and "**0.0000**" in text["markdown"]
    assert r"a\_b\textbar{}\&\%" in text["latex"]

    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(text["html"])
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 12 * 4 and all(source.startswith("data:image/") for source in sources)
    assert sum(len(a["points"].split()) == 256 for tag, a in tags if tag == "polyline") == 8


@pytest.mark.parametrize(
    ("size", "flags", "status"), [((80, 60), [], 0), ((64, 64), [], 1), ((64, 64), ["--resize"], 0)]
)
def test_evaluate_other_size_is_resized_or_rejected(tmp_path, capsys, size, flags, status):
    save_image(tmp_path / "p/x.png", cv2.resize(MASK, size, interpolation=cv2.INTER_AREA))
    save_image(tmp_path / "m/x.png", MASK)
    assert run_cli("evaluate", tmp_path / "p", tmp_path / "m", *flags) == status
    assert ("another aspect ratio" if status else "1 predictions were resized") in capsys.readouterr().err


def test_evaluate_mask_follows_exif_orientation_of_sibling_image(tmp_path, capsys):
    save_image(tmp_path / "p/x.png", np.rot90(MASK, -1))
    save_image(tmp_path / "masks/x_mask.png", MASK)
    assert run_cli("evaluate", tmp_path / "p", tmp_path / "masks") == 1
    assert "--photos" in capsys.readouterr().err
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(tmp_path / "images/x.JPG", IMAGE, exif=exif)
    assert run_cli("evaluate", tmp_path / "p", tmp_path / "masks", "--json", tmp_path / "s.json") == 0
    assert json.loads((tmp_path / "s.json").read_text())["MAE"] == 0


def run_comparison(root, *flags):
    return run_cli(
        "evaluate", root / "exact", root / UNSAFE_NAME, root / "gt", "--workers", 1, "--datasets", *flags
    )


def score_methods(root, names=("exact", UNSAFE_NAME)):
    evaluations, _ = plan_evaluations({name: root / name for name in names}, root / "gt", [])
    run_evaluations(evaluations, worker_count=1)
    return evaluations


def test_wide_table_has_row_per_method_and_dashes_for_missing_dataset(root, capsys):
    shutil.rmtree(root / "exact/B")
    flags = [
        part
        for output_format in ("latex", "markdown", "json", "csv")
        for part in (f"--{output_format}", root / output_format)
    ]
    assert run_comparison(root, "--names", "Ours", "Theirs", "--metrics", "mae,Fm_weighted", *flags) == 0
    assert "Ours has no scores on B" in capsys.readouterr().err
    results = json.loads((root / "json").read_text())["results"]
    assert [row["dataset"] + row["method"] for row in results] == ["AOurs", "ATheirs", "BTheirs"]
    assert list(results[0]["scores"]) == [*STANDARD_KEYS, "Fm_weighted"]
    assert (root / "csv").read_text().splitlines()[0].endswith('"images","MAE","Fm_weighted"')

    baseline_scores = [row["scores"][key] for row in results[1:] for key in ("MAE", "Fm_weighted")]
    assert (root / "latex").read_text().splitlines()[2:-2] == [
        r" & \multicolumn{2}{c}{A} & \multicolumn{2}{c}{B} \\",
        r"\cmidrule(lr){2-3} \cmidrule(lr){4-5}",
        "Method" + r" & $\mathcal{M}$$\downarrow$ & $F_\beta^\omega$$\uparrow$" * 2 + r" \\",
        r"\midrule",
        r"Ours & \textbf{0.000} & \textbf{1.000} & -- & -- \\",
        "Theirs & " + " & ".join(f"{value:.3f}" for value in baseline_scores) + r" \\",
    ]
    assert (root / "markdown").read_text().splitlines()[3] == "| Ours | **0.0000** | **1.0000** | – | – |"


def test_long_table_has_row_per_method_and_dataset(root):
    assert run_comparison(root, "--long", "--markdown", root / "t.md") == 0
    header, _, *body = (root / "t.md").read_text().splitlines()
    assert header.count("|") == 4 + len(STANDARD_KEYS) and body[2].startswith(
        "| B | exact | 3 | **0.0000** |"
    )


def test_wide_table_bolds_all_scores_tied_after_rounding():
    rows = [
        ScoreRow("A", name, 1, {"Sm": value}) for name, value in (("a", 0.9121), ("b", 0.9124), ("c", 0.91))
    ]
    assert [wide_tables.format_latex_table(rows, digits).count("textbf") for digits in (3, 4)] == [2, 1]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX")
def test_latex_table_and_curves_compile_with_escaped_names(root):
    names = [r"[a]\input{x}--#1", "*b^2~<c>|%"]
    flags = ["--latex", root / "t.tex", "--curves", root / "c.pdf", "--metrics", *METRIC_KEYS]
    assert run_comparison(root, "A", "--names", *names, *flags) == 0
    (root / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\resizebox{\linewidth}{!}{\input{t}}\par\includegraphics{c.pdf}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=root, check=True, stdin=subprocess.DEVNULL)
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=root, text=True)
    assert text.count(names[0]) == 2 and text.count("<c>|%") == 2  # In the table and in the legend.


@pytest.mark.parametrize(
    ("remove", "flags", "message"),
    [
        ("exact/B/1.png", [], "1.png: has no prediction"),
        ("exact/B/*", [], "0.png: has no prediction"),
        ("exact/*", [], "none of the datasets A, B"),
        ("exact", [], "exact: no such directory"),
        ("[e=]*/B", ["A", "B"], "B: no prediction directory"),
        (None, ["--names", "one"], "each of the 2 prediction directories"),
        (None, ["--names", "one", "one"], "a different name"),
        (None, ["--metrics", "IoU"], "not 'IoU'"),
        (None, ["--sheet-by", "Fm_max"], "not 'Fm_max'"),
        (None, ["--sheet", "s.gif"], "ends in .pdf"),
        (None, ["--curves", "t.csv", "--csv", "t.csv"], "two outputs"),
        (None, ["--sheet", "gt/A/masks/0.png"], "no unchanged result"),
        (None, ["--curves", "gt/A/images/0.jpg"], "no unchanged result"),
    ],
)
def test_evaluate_invalid_arguments_fail_before_scoring(root, capsys, monkeypatch, remove, flags, message):
    monkeypatch.chdir(root)
    for path in list(root.glob(remove)) if remove else []:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert run_comparison(root, *flags) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_curves_equal_thresholded_precision_and_recall(root):
    assert run_comparison(root, "A", "--curves", root / "c.csv") == 0
    rows = list(csv.DictReader((root / "c.csv").read_text().splitlines()))[256:]
    assert [int(row["threshold"]) for row in rows] == list(range(256)) and rows[0][
        "method"
    ] == "'" + UNSAFE_NAME
    masks = [make_scene(seed=index)[1] > 128 for index in range(3)]
    predictions = [np.array(Image.open(root / UNSAFE_NAME / f"A/{index}.png")) for index in range(3)]
    for threshold in (0, 15, 128, 255):
        samples = [
            (prediction >= threshold, mask) for prediction, mask in zip(predictions, masks, strict=True)
        ]
        expected = np.mean(
            [(mask[binary_mask].mean(), binary_mask[mask].mean()) for binary_mask, mask in samples], axis=0
        )
        assert [float(rows[threshold][key]) for key in ("precision", "recall")] == pytest.approx(expected)

    pr_axes, f_axes = draw_curves(score_methods(root)).axes[:2]
    assert pr_axes.lines[1].get_xydata()[::-1].tolist() == [
        [float(r["recall"]), float(r["precision"])] for r in rows
    ]
    assert dict(f_axes.lines[1].get_xydata())[15] == float(rows[15]["f_measure"])


def test_draw_curves_keeps_method_color_when_another_lacks_dataset(root):
    shutil.rmtree(root / "exact/B")
    on_a, _, on_b, _ = draw_curves(score_methods(root)).axes
    assert [line.get_color() for line in on_b.lines] == [on_a.lines[1].get_color()]


def test_comparison_grid_selects_max_disagreement_round_robin(root):
    for name in ("A/1.png", "B/0.png"):
        save_image(root / UNSAFE_NAME / name, 255 - np.array(Image.open(root / "exact" / name)))
    save_image(root / UNSAFE_NAME / "A/2.png", np.zeros_like(MASK))
    evaluations = score_methods(root)
    selected = [
        comparison.dataset + comparison.samples["exact"].name
        for comparison in select_max_disagreement_images(evaluations, "Sm", 3)
    ]
    assert selected == ["A1", "A2", "B0"]
    files = ["gt/A/images/1.jpg", "gt/A/masks/1.png", "exact/A/1.png", f"{UNSAFE_NAME}/A/1.png"]
    for axes, file in zip(draw_comparison_grid(evaluations, "Sm", 1).axes, files, strict=True):
        assert np.array_equal(axes.images[0].get_array(), Image.open(root / file))


@pytest.mark.parametrize("seed", range(5))
def test_find_max_disagreement_crop_contains_difference(seed):
    rng = np.random.default_rng(seed)
    one = np.zeros(rng.integers(300, 1500, 2), np.uint8)
    other, (y, x) = one.copy(), rng.integers(0, np.array(one.shape) - 8)
    other[y : y + 8, x : x + 8] = 255
    left, foreground_value, size = find_max_disagreement_crop([one, other])
    assert other[foreground_value : foreground_value + size, left : left + size].shape == (size, size)
    assert other[foreground_value : foreground_value + size, left : left + size].sum() == other.sum()


def test_comparison_grid_applies_exif_orientation(tmp_path):
    image, mask = (cv2.resize(image, (640, 480), interpolation=cv2.INTER_NEAREST) for image in (IMAGE, MASK))
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(tmp_path / "gt/A/images/x.jpg", image, exif=exif)
    for directory, pixels in (("gt/A/masks", mask), ("stored/A", mask), ("upright/A", np.rot90(mask, -1))):
        save_image(tmp_path / directory / "x.png", pixels)
    grid = draw_comparison_grid(score_methods(tmp_path, ("stored", "upright")), "Sm", 1).axes
    shown = [axes.images[0].get_array() for axes in grid]
    assert shown[0].shape == (600, 450, 3) and all(np.array_equal(shown[1], image) for image in shown[2:])
    assert [len(axes.child_axes) for axes in grid] == [1] * 4


def test_figures_overwrite_only_results_of_same_kind(root):
    sheets = [root / name for name in ("s.pdf", "s.PNG")]
    flags = ["A", "--names", r"$\bad{$", "_b", "--sheet-rows", 1, "--sheet"]
    assert run_comparison(root, *flags, *sheets) == 0
    content = sheets[0].read_bytes()
    assert run_comparison(root, *flags, sheets[0]) == 0 and sheets[0].read_bytes() == content
    assert [read_provenance(path).kind for path in sheets] == ["sheet"] * 2 and Image.open(
        sheets[1]
    ).width > 1500
    assert b"/Type3" not in content and re.search(rb"%%EOF\n%.*\n$", content)
    assert run_comparison(root, "--curves", sheets[0]) == 1
