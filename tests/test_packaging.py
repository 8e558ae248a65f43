import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT, TINY_RUN_OPTIONS, run_python

# Without compression, which is slow for the weights files.
BUILD_WHEEL = """from setuptools import build_meta
build_meta.build_wheel("..", {"--build-option": "--compression=stored"})"""


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(directory) for path in paths}


def test_wheel_contains_all_files_and_trains_outside_checkout(dataset_root, tmp_path):
    ignore_patterns = shutil.ignore_patterns(".*", "data", "work_dirs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignore_patterns)
    run_python("-c", BUILD_WHEEL, cwd=source)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    for directory, installed_directory in (("wigseg", "site/wigseg"), ("configs", "site/wigseg/configs")):
        assert list_files(source / directory) - list_files(tmp_path / installed_directory) == set()

    shutil.rmtree(source)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    module_path = run_python("-c", "import wigseg; print(wigseg.__file__)", cwd=tmp_path, env=environment)
    assert module_path.startswith(str(tmp_path))
    arguments = ["train", "configs/demo.py", "--data", dataset_root, *TINY_RUN_OPTIONS]
    command = [sys.executable, "-m", "wigseg", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    messages = re.findall(r" - mmengine - (.*)", result.stdout)
    assert [text for text in messages if not re.match(r"INFO - (wigseg |Epoch\(|Saved |$)", text)] == []
    assert (tmp_path / "work_dirs/demo/best.pth").exists()


@pytest.fixture
def run_make(tmp_path):
    """Dry-run `make` in a fresh copy, with mock interpreters as the only ones on PATH."""
    for name in ("Makefile", "setup.cfg", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    (bin_directory := tmp_path / "bin").mkdir()
    for program in ("make", "cat", "grep"):
        (bin_directory / program).symlink_to(shutil.which(program) or pytest.skip(f"{program} is missing"))

    def run_target(target, interpreter_versions):
        for name, version in interpreter_versions.items():
            (bin_directory / name).write_text(f"#!/bin/sh\necho Python {version}\n")
            (bin_directory / name).chmod(0o755)
        command, environment = ["make", "--dry-run", target], {"PATH": str(bin_directory)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run_target


@pytest.mark.parametrize(
    ("interpreter_versions", "expected"),
    [
        ({"python3": "3.15.1", "python3.14": "3.14.8"}, "python3.14"),
        ({"python3": "3.14.0"}, "python3"),
        ({"python3": "3.15.1", "python": "3.14.2"}, "python"),
    ],
)
def test_make_several_interpreters_selects_pinned_version(run_make, interpreter_versions, expected):
    assert run_make("test", interpreter_versions).stdout.startswith(f'"{expected}" -m venv')


def test_make_pinned_version_missing_prints_one_line(run_make):
    result = run_make("cutout", {"python3": "3.15.1"})
    assert result.returncode and not result.stdout
    assert len(result.stderr.splitlines()) == 1 and "uv python install 3.14" in result.stderr


def test_make_venv_of_other_version_is_kept_and_reported(run_make, tmp_path):
    (tmp_path / ".venv").mkdir()
    result = run_make("cutout", {"python3": "3.14.0"})
    assert result.returncode and not result.stdout and "Delete it" in result.stderr


def test_make_cutout_installs_no_extra(run_make):
    commands = run_make("cutout", {"python3": "3.14.0"}).stdout
    assert "-e .\n" in commands and "[dev]" not in commands and "pysodmetrics" not in commands


def test_predict_command_success_prints_no_library_output(dataset_root, tmp_path):
    image_path, output_path = next((dataset_root / "test/images").iterdir()), tmp_path / "cutout.png"
    arguments = ["predict", image_path, "-o", output_path, "--model", "lite", "--format", "cutout"]
    result = subprocess.run([sys.executable, "-m", "wigseg", *arguments], capture_output=True, text=True)
    assert result.returncode == 0
    assert len((result.stdout + result.stderr).splitlines()) == 1, result.stderr
