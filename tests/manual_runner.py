"""Runs the shell commands and Python snippets of a Markdown page in this process."""

import argparse
import io
import os
import re
import runpy
import shlex
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from starlette.testclient import TestClient

from tests.helpers import ROOT
from wigseg.cli import main
from wigseg.config_files import find_config
from wigseg.engine.config.loading import load_config


class Example(NamedTuple):
    language: str  # "sh" for one command, or "python" for one block.
    source: str


def list_examples(page):
    examples = []
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
        if language == "python":
            examples.append(Example(language, block))
        else:
            lines = block.replace("\\\n", "").splitlines()
            examples += [Example(language, re.sub(r"\s+# .*", "", line)) for line in lines]
    return examples


def run_program(arguments):
    """Return the exit status of `wigseg ...`, `python -m MODULE ...` or `python SCRIPT ...`."""
    match arguments:
        case ["wigseg", *flags]:
            return main(flags)
        case ["python", "-m", target, *flags]:
            run = runpy.run_module
        case ["python", script, *flags]:
            run, target = runpy.run_path, str(ROOT / script)
        case _:
            pytest.fail(f"The program {arguments[0]!r} is neither supported nor excluded")
    with mock.patch("sys.argv", [target, *flags]):
        try:
            run(target, run_name="__main__")
        except SystemExit as error:
            return error.code
    return 0


class ArgumentsParsed(BaseException):
    """Stops a program once its arguments are parsed."""


def check_arguments(command):
    """Run a wigseg command or a benchmark only as far as its argument parser, and find its config."""
    command = re.sub(r"^torchrun .*(?=tools/)", "python ", command)
    if not command.startswith(("wigseg ", "python tools/", "python -m benchmarks")):
        return
    parse_known_args = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(*arguments):
        raise ArgumentsParsed(*parse_known_args(*arguments))

    with (
        mock.patch("argparse.ArgumentParser.parse_known_args", parse_and_stop),
        pytest.raises(ArgumentsParsed) as stop,
    ):
        run_program(shlex.split(command))
    options, unknown_arguments = stop.value.args
    assert not unknown_arguments
    if "config" in options:
        find_config(options.config)


class PageRunner:
    """Runs one page's examples in the current directory. Its Python blocks share `namespace`.

    Args:
        overrides: (pattern, replacement) pairs for `re.sub`, applied in order to each example.
        exclusions: Maps a pattern to the reason why an example that starts with it is only parsed.
    """

    def __init__(self, overrides, exclusions):
        self.overrides, self.exclusions = overrides, exclusions
        self.namespace, self.server_app = {}, None

    def run_example(self, example):
        language, source = example
        if any(re.match(pattern, source) for pattern in self.exclusions):
            return check_arguments(source) if language == "sh" else compile(source, "<manual>", "exec")
        for pattern, replacement in self.overrides:
            source = re.sub(pattern, replacement, source)
        return self.run_command(source) if language == "sh" else self.run_block(source)

    def run_block(self, source):
        """A block that starts with `# NAME.py` is also saved as that file. A config is loaded from it."""
        if header := re.match(r"# (\w+\.py)\b", source):
            Path(header[1]).write_text(source, "utf-8")
        if "_base_ =" in source:
            load_config(header[1])
        elif not header:
            exec(source, self.namespace)
        else:
            compile(source, header[1], "exec")

    def run_command(self, command):
        arguments = shlex.split(os.path.expandvars(command))
        with ExitStack() as stack:
            if arguments[0] == "cat":
                _, input_path, _, *arguments = arguments
                stdin = io.TextIOWrapper(io.BytesIO(Path(input_path).read_bytes()))
                stack.enter_context(mock.patch.object(sys, "stdin", stdin))
            if ">" in arguments:
                *arguments, _, output_path = arguments
                stack.enter_context(redirect_stdout(stack.enter_context(open(output_path, "w"))))
            if arguments[0] == "curl":
                return self.send_request(arguments[1:])
            run_server = stack.enter_context(mock.patch("uvicorn.Server.run", autospec=True))
            assert run_program(arguments) == 0, command
        if run_server.called:
            self.server_app = run_server.call_args.args[0].config.app

    def send_request(self, curl_arguments):
        """Send curl's form to the app of the last `wigseg serve`, without a socket."""
        parser = argparse.ArgumentParser("curl")
        parser.add_argument("url")
        parser.add_argument("-o")
        parser.add_argument("-F", dest="fields", action="append", type=lambda text: text.split("=", 1))
        parser.add_argument("-H", dest="headers", action="append", type=lambda text: text.split(": ", 1))
        request = parser.parse_args(curl_arguments)
        files = {name: Path(value[1:]).read_bytes() for name, value in request.fields if value[0] == "@"}
        form = {name: value for name, value in request.fields if name not in files}
        with TestClient(self.server_app) as client:
            response = client.post(request.url, data=form, files=files, headers=dict(request.headers or []))
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("image/")
