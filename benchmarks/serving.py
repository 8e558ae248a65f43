"""Load-test `wigseg serve` with valid and invalid uploads on loopback, against `wigseg predict`."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import requests
from PIL import Image

from wigseg.datasets.samples import list_images
from wigseg.datasets.synthetic.scenes import generate_layout
from wigseg.io.encoders import RenderedImage

IMAGE_COUNT = 20
VALID_RATIO = 0.5
MAX_MEGABYTES, MAX_MEGAPIXELS = (
    10,
    20,
)  # The server's limits: low, so that uploads above them are cheap to make.
TIMEOUT_SECONDS = 120  # For one response.
WIGSEG_COMMAND = (sys.executable, "-m", "wigseg")


class Upload(NamedTuple):
    content: bytes
    fields: dict[str, str]
    status: int  # The expected status code.
    image_index: int | None = None  # None for an invalid upload.


class Reply(NamedTuple):
    is_correct: bool
    seconds: float
    resident_bytes: int  # The server's, after the response.


def make_uploads(images: list[bytes], count: int) -> list[Upload]:
    invalid = [
        Upload(b"", {}, 400),
        Upload(b"This is not an image.", {}, 400),
        Upload(images[0][: len(images[0]) // 2], {}, 400),
        Upload(images[0], {"bgc": "300,0,0,255"}, 400),
        Upload(images[0], {"type": "jpeg"}, 400),
        Upload(RenderedImage(np.zeros((MAX_MEGAPIXELS * 1000 + 1, 1000), np.uint8)).encode(), {}, 413),
        Upload(bytes(MAX_MEGABYTES * 10**6 + 1), {}, 413),
    ]
    valid = [Upload(content, {}, 200, index) for index, content in enumerate(images)]
    uploads = [valid[index % len(valid)] for index in range(round(VALID_RATIO * count))]
    uploads += [invalid[index % len(invalid)] for index in range(count - len(uploads))]
    return random.Random(0).sample(uploads, count)


def run_batch(images: list[bytes], count: int, flags: list[str]) -> tuple[float, list[bytes]]:
    """The command's images per second after start-up, and its cut-out of each image."""
    with tempfile.TemporaryDirectory() as directory:
        input_directory, output_directory = Path(directory, "images"), Path(directory, "out")
        input_directory.mkdir()
        for index in range(max(count, len(images))):
            (input_directory / f"{index:05}.jpg").write_bytes(images[index % len(images)])
        command = [
            *WIGSEG_COMMAND,
            "predict",
            str(input_directory),
            "-o",
            str(output_directory),
            "--format",
            "cutout",
            *flags,
        ]
        subprocess.run(command, check=True, capture_output=True)
        results = sorted(output_directory.glob("*.png"))
        rate = (len(results) - 1) / (results[-1].stat().st_mtime - results[0].stat().st_mtime)
        return rate, [path.read_bytes() for path in results[: len(images)]]


@contextmanager
def start_server(flags: list[str]) -> Iterator[tuple[str, int]]:
    """Start the server, and yield its URL and process ID."""
    limits = ["--max-megabytes", str(MAX_MEGABYTES), "--max-megapixels", str(MAX_MEGAPIXELS)]
    command = [*WIGSEG_COMMAND, "serve", "--port", "0", *limits, *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"WIGSEG_TOKEN": ""}
    ) as server:
        try:
            yield (
                next(text for text in server.stdout or () if text.startswith("The API")).split()[-1],
                server.pid,
            )
        finally:
            server.terminate()


def run_server(
    uploads: list[Upload], expected: list[bytes], client_count: int, flags: list[str]
) -> tuple[float, list[Reply]]:
    """The seconds for all uploads, and the reply to each."""

    @cache  # So that checking takes little CPU time from the server.
    def is_expected_cutout(image_index: int, content: bytes) -> bool:
        served, written = (np.array(Image.open(BytesIO(file))) for file in (content, expected[image_index]))
        return np.array_equal(served, written)

    def send_upload(url: str, pid: int, upload: Upload) -> Reply:
        start = time.perf_counter()
        response = requests.post(
            f"{url}/remove", upload.fields, files={"file": upload.content}, timeout=TIMEOUT_SECONDS
        )
        seconds = time.perf_counter() - start
        is_correct = response.status_code == upload.status and (
            bool(response.json()["detail"])
            if upload.image_index is None
            else is_expected_cutout(upload.image_index, response.content)
        )
        page_count = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return Reply(is_correct, seconds, page_count * os.sysconf("SC_PAGE_SIZE"))

    with start_server(flags) as server, ThreadPoolExecutor(client_count) as pool:
        requests.get(f"{server[0]}/health", timeout=TIMEOUT_SECONDS).raise_for_status()
        start = time.perf_counter()
        replies = list(pool.map(partial(send_upload, *server), uploads))
        return time.perf_counter() - start, replies


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.serving", description=__doc__, epilog="Other flags go to both commands."
    )
    parser.add_argument("--photos", type=Path, metavar="DIR", help="JPEG images (default: synthetic scenes)")
    parser.add_argument("--uploads", type=int, default=500)
    parser.add_argument("--clients", type=int, default=8)
    arguments, flags = parser.parse_known_args()

    if arguments.photos:
        images = [path.read_bytes() for path in list_images(arguments.photos)[:IMAGE_COUNT]]
    else:
        scenes = (generate_layout((300, 400), np.random.default_rng(seed))[0] for seed in range(IMAGE_COUNT))
        images = [RenderedImage(scene).encode("jpeg") for scene in scenes]
    uploads = make_uploads(images, arguments.uploads)
    valid = sum(upload.status == 200 for upload in uploads)
    # Before and after, so that a change in the computer's load shows.
    rate_before, expected = run_batch(images, valid // 5, flags)
    seconds, replies = run_server(uploads, expected, arguments.clients, flags)
    rate_after, _ = run_batch(images, valid // 5, flags)

    memory_quintiles = np.array_split([reply.resident_bytes / 1e6 for reply in replies], 5)
    rejection_seconds = [
        reply.seconds for upload, reply in zip(uploads, replies, strict=True) if upload.status == 413
    ]
    correct_count = sum(reply.is_correct for reply in replies)
    print(f"Correct responses: {correct_count} of {len(replies)}. Valid uploads: {valid}")
    print(
        f"Images per second: server {valid / seconds:.2f}, "
        f"batch {rate_before:.2f} before and {rate_after:.2f} after"
    )
    print(f"Server / batch: {valid / seconds / np.mean([rate_before, rate_after]):.2f}")
    print(
        "Median MB resident in each fifth of the run:",
        *(f"{np.median(fifth):.0f}" for fifth in memory_quintiles),
    )
    print(f"Seconds to a 413: median {np.median(rejection_seconds):.3f}, max {max(rejection_seconds):.3f}")
    print(f"Load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
