"""`wigseg serve`."""

import argparse
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from wigseg.cli.arguments import (
    add_device_argument,
    add_inference_arguments,
    add_model_arguments,
    build_predictor,
    get_inference_overrides,
    parse_positive_int,
)
from wigseg.errors import WigsegError
from wigseg.serve.access import build_access_policy
from wigseg.serve.limits import Limits

if TYPE_CHECKING:
    from wigseg.predictor import Predictor

TOKEN_VARIABLE = "WIGSEG_TOKEN"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    access = parser.add_argument_group(
        "access", f"A server that other hosts can reach needs a token: ${TOKEN_VARIABLE}, or a generated one."
    )
    access.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    access.add_argument("--port", type=int, default=7000, help="0 selects a free port (default: %(default)s)")
    for flag, metavar, description in (
        ("--allow-host", "NAME", "an additional host name of this server"),
        ("--allow-origin", "URL", "an origin that may send cross-origin requests"),
    ):
        access.add_argument(
            flag, action="append", default=[], metavar=metavar, help=f"{description}; repeatable"
        )
    limits = parser.add_argument_group("limits")
    for flag, default, description in (
        ("--max-megabytes", Limits.megabytes, "maximum request size"),
        ("--max-megapixels", Limits.megapixels, "maximum image size"),
        ("--max-queue", Limits.queue, "maximum number of pending requests"),
    ):
        limits.add_argument(
            flag,
            type=parse_positive_int,
            default=default,
            metavar="N",
            help=f"{description} (default: {default})",
        )
    add_device_argument(parser)
    parser.add_argument(
        "--vocabulary", type=Path, metavar="FILE", help="a custom vocabulary from `wigseg train gipcol`"
    )
    add_model_arguments(parser)
    add_inference_arguments(parser)


def _load_included_model(arguments: argparse.Namespace, name: str) -> Predictor:
    # `build_predictor` changes the import system and freezes the heap, which suits only the start.
    from wigseg.predictor import Predictor

    overrides = get_inference_overrides(arguments)
    return Predictor(None, arguments.device, arguments.encoder_dir, model=name, **overrides)


def run_command(arguments: argparse.Namespace) -> None:
    libraries = ("fastapi", "fastapi_offline", "python_multipart", "uvicorn")
    if missing_libraries := [name for name in libraries if find_spec(name) is None]:
        raise WigsegError(
            f"The server needs {', '.join(missing_libraries)}. "
            'In the wigseg directory, run: pip install ".[serve]"'
        )
    from wigseg.serve.server import create_server, get_base_url, open_listener

    with open_listener(arguments.host, arguments.port) as listener:
        address, configured_token = listener.getsockname()[0], os.environ.get(TOKEN_VARIABLE)
        access = build_access_policy(
            arguments.host, address, configured_token, arguments.allow_host, arguments.allow_origin
        )
        print("Loading the model...", flush=True)
        predictor = build_predictor(arguments)
        from wigseg.serve.app import create_app
        from wigseg.serve.model_pool import ModelPool

        if arguments.vocabulary:
            _ = predictor.selector  # Reports an invalid file now, not at the first text prompt.
        limits = Limits(arguments.max_megabytes, arguments.max_megapixels, arguments.max_queue)
        models = ModelPool(
            predictor,
            None if arguments.checkpoint else arguments.model or "default",
            partial(_load_included_model, arguments) if predictor.backend.uses_torch else None,
        )
        server, url = create_server(create_app(models, access, limits)), get_base_url(listener)
        # A configured token is never printed. In the URL fragment, a token is not sent with requests.
        generated_token = None if configured_token else access.token
        print(f"The page: {url}/" + (f"#token={generated_token}" if generated_token else ""))
        print(f"The API:  {url}/api" + (f", with the token {generated_token}" if generated_token else ""))
        print(
            f"Ready ({predictor.backend.describe_settings()}, {predictor.device}). Ctrl-C stops it.",
            flush=True,
        )
        server.run([listener])
