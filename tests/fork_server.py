"""Runs Python in a process that has imported torch, timm and mmengine, but neither wigseg nor mmseg.

A new interpreter takes ten seconds to import them. A test of startup or of shutdown needs `run_python`.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch

PRELOADED_MODULES = [
    *("timm", "mmengine.runner", "mmcv.cnn", "albumentations", "numba.np.arraymath", "scipy.optimize"),
    *("torch.utils.tensorboard", "matplotlib.pyplot"),
]


def _run_arguments(arguments, directory, environment, output_directory):
    gc.freeze()
    torch.set_num_threads(1)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(output_directory, name), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = arguments[1:]
    match arguments:
        case ["-c", source, *_]:
            exec(source, {"__name__": "__main__"})
        case ["-m", module_name, *_]:
            runpy.run_module(module_name, run_name="__main__")


def run_preloaded(*arguments, cwd=".", env=None, timeout=300):
    """Like `run_python`, for the arguments `-c SOURCE ...` or `-m MODULE ...`."""
    if torch.cuda.is_available():  # CUDA does not work in a forked process.
        from tests.helpers import run_python

        return run_python(*arguments, cwd=cwd, env=env, timeout=timeout)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    with tempfile.TemporaryDirectory() as output_directory:
        options = [*map(str, arguments)], cwd, dict(env or os.environ), output_directory
        process = context.Process(target=_run_arguments, args=options)
        process.start()
        process.join(timeout)
        process.kill()
        stdout, stderr = (Path(output_directory, name).read_text() for name in ("stdout", "stderr"))
    assert process.exitcode == 0, stdout + stderr
    return stdout
