import json
import zipfile
from io import BytesIO

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.helpers import ROOT, make_scene, save_image
from tests.image_helpers import encode_image, insert_png_chunk
from wigseg.errors import ResultConflictError, WigsegError
from wigseg.io.files import atomic_write, remove_partial_files, write_bytes
from wigseg.io.images import read_image
from wigseg.io.provenance import Provenance, compute_hash, read_provenance
from wigseg.io.results import check_output_path, open_result, write_result, write_verbatim_result

RGB, MASK = make_scene()
MASK_PNG = encode_image(MASK, "PNG")
PROVENANCE = Provenance("a1", "mask", "b2")
FILE_TYPES = ["PNG", "JPEG", "WEBP", "TIFF"]


def encode_as_version_0_1(pixels):
    return insert_png_chunk(encode_image(pixels, "PNG"), b"tEXt", b"Software\0wigseg")


@pytest.mark.parametrize("provenance", [PROVENANCE, PROVENANCE._replace(recipe="odd")])
@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_write_result_stamp_does_not_change_decoded_pixels(tmp_path, capfd, file_type, provenance):
    path, unstamped = tmp_path / "x", encode_image(RGB, file_type)
    write_result(path, unstamped, provenance)
    expected = np.asarray(Image.open(BytesIO(unstamped)))
    Image.open(path).verify()
    for pixels in (Image.open(path), cv2.imread(path)[..., ::-1], read_image(path).rgb):
        assert np.array_equal(pixels, expected)
    assert read_provenance(path) == provenance and not capfd.readouterr().err


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_write_result_rejects_other_source_kind_or_variant(tmp_path, file_type):
    path, content = tmp_path / "x", encode_image(MASK, file_type)
    path.touch()
    write_result(path, content, PROVENANCE)
    for other in (
        PROVENANCE._replace(source="c3"),
        PROVENANCE._replace(kind="cutout"),
        PROVENANCE._replace(variant="d4"),
    ):
        with pytest.raises(WigsegError, match="Choose another output"):
            write_result(path, content, other)
        assert read_provenance(path) == PROVENANCE
    for provenance, overwrite in (
        (PROVENANCE._replace(recipe="better"), False),
        (Provenance("c3", "cutout"), True),
    ):
        write_result(path, content, provenance, overwrite)
        assert read_provenance(path) == provenance


def test_write_result_stamped_json_stays_valid(tmp_path):
    write_result(tmp_path / "x.json", b'{"object": "boot"}', PROVENANCE)
    assert json.loads((tmp_path / "x.json").read_text())["object"] == "boot"
    assert read_provenance(tmp_path / "x.json") == PROVENANCE


def write_edited_result(path):
    """Like an editor that preserves text chunks."""
    write_result(path, MASK_PNG, PROVENANCE)
    stamp = path.read_bytes()[len(MASK_PNG) - 12 :]
    path.write_bytes(encode_image(255 - MASK, "PNG")[:-12] + stamp)


def write_read_only_result(path):
    write_result(path, MASK_PNG, PROVENANCE)
    path.chmod(0o444)


def write_symlink(path):
    write_result(path.with_name("real.png"), MASK_PNG, PROVENANCE)
    path.symlink_to("real.png")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "create_file",
    [
        lambda path: save_image(path, MASK),
        lambda path: path.write_text("notes"),
        write_edited_result,
        write_read_only_result,
        write_symlink,
    ],
)
def test_write_result_user_file_is_never_replaced(tmp_path, create_file, overwrite):
    create_file(path := tmp_path / "x.png")
    expected = path.read_bytes()
    with pytest.raises(WigsegError, match=r"x\.png: "):
        write_result(path, encode_image(RGB, "PNG"), PROVENANCE, overwrite)
    assert path.read_bytes() == expected


def test_open_result_file_created_during_write_is_kept(tmp_path):
    with pytest.raises(WigsegError), open_result(tmp_path / "x.png", PROVENANCE) as file:
        file.write(MASK_PNG)
        (tmp_path / "x.png").write_text("notes")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["notes"]


def test_write_result_version_0_1_file_is_kept(tmp_path):
    (path := tmp_path / "x.png").write_bytes(encode_as_version_0_1(MASK))
    with pytest.raises(WigsegError, match="no unchanged result"):
        write_result(path, MASK_PNG, PROVENANCE, overwrite=True)


@pytest.mark.parametrize("name", ["mask.png", "white.jpg", "cutout.webp", "alpha.tif"])
def test_check_output_path_stamp_2_is_recognized(tmp_path, name):
    """Commit 8c5977c wrote the results in stamp_2.zip from its image.png."""
    zipfile.ZipFile(ROOT / "tests/stamp_2.zip").extractall(tmp_path)
    path = tmp_path / name
    stored = read_provenance(path)
    assert stored.source == compute_hash(tmp_path / "image.png")
    assert stored.kind == path.stem.replace("white", "cutout")
    check_output_path(path, stored._replace(recipe="newer", variant=""))
    check_output_path(path, stored._replace(variant="same_settings"))
    for other in (stored._replace(source="c3", variant=""), stored._replace(recipe="newer", variant="box")):
        with pytest.raises(ResultConflictError):
            check_output_path(path, other)
        check_output_path(path, other, overwrite=True)


@given(st.binary(min_size=1, max_size=600), st.data())
def test_write_verbatim_result_any_edit_makes_a_user_file(tmp_path_factory, content, data):
    path = tmp_path_factory.mktemp("verbatim") / "table.csv"
    for version in (b"earlier", content):
        write_verbatim_result(path, version, PROVENANCE)
    assert path.read_bytes() == content and read_provenance(path) == PROVENANCE
    index = data.draw(st.integers(0, len(content)))
    path.write_bytes(content[:index] + b"edit" + content[index:])
    with pytest.raises(WigsegError, match="no unchanged result"):
        write_verbatim_result(path, content, PROVENANCE, overwrite=True)


def test_read_provenance_key_added_after_stamp_returns_none(tmp_path):
    write_result(path := tmp_path / "x.json", b'{"object": "boot"}', PROVENANCE)
    path.write_text(path.read_text().replace('"}', '", "checked": true}'))
    assert read_provenance(path) is None


def test_remove_partial_files_keeps_files_being_written(tmp_path):
    (tmp_path / ".wigseg-0123.partial").write_text("truncated")
    with atomic_write(tmp_path / "slow") as file:
        remove_partial_files(tmp_path)
        write_bytes(tmp_path / "fast", b"1")
        file.write(b"2")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"fast": "1", "slow": "2"}
