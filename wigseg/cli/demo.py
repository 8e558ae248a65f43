"""`wigseg demo`."""

import argparse
import tempfile
import time
from pathlib import Path

SPLIT_SIZES = {"train": (48, (864, 1536)), "test": (4, (2160, 3840))}  # Sample count and (height, width).
CONFIG_NAME = "demo"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir", type=Path, default="work_dirs/demo", metavar="DIR", help="(default: %(default)s)"
    )


def run_command(arguments: argparse.Namespace) -> None:
    import numpy as np
    from matplotlib import cbook

    from wigseg.datasets.synthetic.generate import generate_dataset
    from wigseg.engine.config.loading import load_config
    from wigseg.engine.testing import run_testing
    from wigseg.engine.training import run_training
    from wigseg.io.encoders import encode_png
    from wigseg.io.images import read_image
    from wigseg.io.provenance import Provenance
    from wigseg.io.results import check_output_path, write_result
    from wigseg.predictor import Predictor
    from wigseg.rendering.options import RenderOptions
    from wigseg.rendering.render import render_image
    from wigseg.runtime.matting import run_matting_network

    provenance, work_dir = Provenance("demo", "demo"), arguments.work_dir
    results_path, portrait_path = work_dir / "results.png", work_dir / "photo.png"
    for path in (results_path, portrait_path):
        check_output_path(path, provenance)
    work_dir.mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d_%H%M%S_"), dir=work_dir))
    for seed, (split, (count, shape)) in enumerate(SPLIT_SIZES.items()):
        generate_dataset(directory / split, count=count, shape=shape, seed=seed)

    paths = str(directory), str(directory / "run")  # The data root and the run's work directory.
    run_training(load_config(CONFIG_NAME, {}, *paths))
    overrides = {"default_hooks.pictures.show_dir": str(directory / "pictures")}
    run_testing(load_config(CONFIG_NAME, overrides, *paths), str(directory / "run" / "best.pth"))
    visualizations = [read_image(path).rgb for path in sorted(directory.glob("pictures/test/*.png"))]
    write_result(results_path, encode_png(np.vstack(visualizations)), provenance)
    print(f"Synthetic images, ground truth, the trained model's masks and its errors: {results_path}")

    # A public-domain portrait of Grace Hopper by the US Navy, which is included in matplotlib.
    image = read_image(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    mask = Predictor()(image.rgb)
    cutout = render_image(image, mask, RenderOptions("cutout", "white"), run_matting_network).pixels
    write_result(portrait_path, encode_png(np.hstack([image.rgb, np.dstack([mask] * 3), cutout])), provenance)
    print(f"A real image, the default model's mask and its cut-out: {portrait_path}")
