"""Evaluation of libvips images in the calling thread. Its own thread pool hangs in a forked process."""

import numpy as np
import pyvips
from pyvips.vimage import FORMAT_TO_TYPESTR

_STRIP_BYTES = 2**19


def copy_to_array(image: pyvips.Image) -> np.ndarray:
    """(H, W, C), in the image's sample type."""
    height, width = image.height, image.width
    samples = np.empty((height, width, image.bands), FORMAT_TO_TYPESTR[image.format])
    region, row_count = pyvips.Region.new(image), max(_STRIP_BYTES // samples[0].nbytes, 1)
    for top in range(0, height, row_count):
        strip = samples[top : top + row_count]
        strip.reshape(-1)[:] = np.frombuffer(region.fetch(0, top, width, len(strip)), samples.dtype)
    return samples
