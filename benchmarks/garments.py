"""Convert the Clothing Co-Parsing dataset (Yang, Luo and Lin, CVPR 2014) for `wigseg train gipcol`.

It labels garments but not colors, so each garment's color is measured from its pixels.
"""

import argparse
import shutil
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import scipy.io

from wigseg.evaluation.tables import format_csv
from wigseg.io.files import write_text
from wigseg.io.images import read_image, write_png

GARMENTS = (
    *("bag", "blazer", "blouse", "boots", "coat", "dress", "hat", "jacket"),
    *("jeans", "pants", "scarf", "shirt", "shorts", "skirt", "sweater"),
)
MIN_AREA = 2000  # Of a garment, in pixels.
MIN_COLOR_RATIO = 0.5  # The fraction of a garment's pixels that must have one color.
MIN_EXAMPLES, MAX_EXAMPLES = 4, 40  # Per color and garment. Without a maximum, half of all would be black.


def classify_color(pixels: np.ndarray) -> str | None:
    """The dominant color's name in uint8 RGB `pixels` (n, 3), or None if there is none."""
    hue, saturation, value = cv2.cvtColor(pixels[None].astype(np.float32) / 255, cv2.COLOR_RGB2HSV)[0].T
    pale, reddish, warm = saturation < 0.17, (hue < 12) | (hue >= 320), (hue >= 12) & (hue < 42)
    rules = {  # The first matching rule applies.
        "black": (value < 0.12) | ((value < 0.25) & (saturation < 0.4)),
        "white": pale & (value > 0.72),
        "grey": pale,
        "pink": reddish & (saturation < 0.5) & (value > 0.6),
        "red": reddish,
        "beige": warm & (saturation < 0.4) & (value > 0.55),
        "orange": warm & (saturation > 0.65) & (value > 0.8),
        "brown": warm,
        "yellow": hue < 68,
        "green": hue < 180,
        "blue": hue < 255,
    }
    name, count = Counter(np.select(list(rules.values()), list(rules), "purple").tolist()).most_common(1)[0]
    return name if count >= MIN_COLOR_RATIO * len(pixels) else None


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.garments", description=__doc__)
    parser.add_argument("source", type=Path, help="a copy of github.com/bearpaw/clothing-co-parsing")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()

    names = [name[0] for name in scipy.io.loadmat(arguments.source / "label_list.mat")["label_list"][0]]
    (arguments.out / "images").mkdir(parents=True)
    pairs: dict[tuple[str, str], list[tuple[str, ...]]] = {}
    for file in sorted((arguments.source / "annotations/pixel-level").glob("*.mat")):
        image_path = Path(shutil.copy(arguments.source / f"photos/{file.stem}.jpg", arguments.out / "images"))
        rgb, classes = read_image(image_path).rgb, scipy.io.loadmat(file)["groundtruth"]
        for garment in GARMENTS:
            region = classes == names.index(garment)
            if region.sum() >= MIN_AREA and (color := classify_color(rgb[region][::7])):
                mask_name = f"{file.stem}-{garment}.png"
                write_png(arguments.out / "masks" / mask_name, region.astype(np.uint8) * 255)
                pairs.setdefault((color, garment), []).append((image_path.name, mask_name, color, garment))
    rows = sorted(
        row for examples in pairs.values() if len(examples) >= MIN_EXAMPLES for row in examples[:MAX_EXAMPLES]
    )
    write_text(arguments.out / "labels.csv", format_csv([("photo", "mask", "attribute", "object"), *rows]))
    print(f"{len(rows)} garments in {len({row[2:] for row in rows})} pairs")


if __name__ == "__main__":
    main()
