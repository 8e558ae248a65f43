"""Checks that the server gives the command's cut-out, in an environment without torch."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
from PIL import Image

os.chdir(sys.argv[1])
assert not any(map(find_spec, ("torch", "timm", "mmseg", "mmengine", "numba")))
expected = np.asarray(Image.open("cutout.png"))
assert 0.2 < expected[..., 3].mean() / 255 < 0.8

command = [sys.executable, "-m", "wigseg", "serve", "--checkpoint", "lite.onnx", "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        url = next(line.split()[2] for line in server.stdout or () if line.startswith("The API:"))
        header = b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="image.jpg"\r\n\r\n'
        body = header + Path("image.jpg").read_bytes() + b"\r\n--boundary--\r\n"
        request = Request(f"{url}/remove", body, {"Content-Type": "multipart/form-data; boundary=boundary"})
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            assert np.array_equal(Image.open(response), expected)
    finally:
        server.terminate()
print("The command and the server run without torch.")
