"""Real servers on the loopback interface, and a fake predictor with known outputs."""

import threading
from contextlib import contextmanager
from functools import cached_property
from io import BytesIO

import cv2
import numpy as np
from PIL import Image

from tests.selection_helpers import COLORS, FakeDetector, FakeSam, FakeSegmenter, draw_rectangles
from wigseg.io.images import read_image
from wigseg.selection.selector import Selector
from wigseg.serve.access import AccessPolicy
from wigseg.serve.app import create_app
from wigseg.serve.limits import Limits
from wigseg.serve.model_pool import ModelPool
from wigseg.serve.server import create_server, get_base_url, open_listener

TOKEN = "a-token-for-the-tests"
RED, BLUE, GREEN = (40, 60, 160, 240), (190, 60, 270, 160), (300, 120, 380, 260)
BOXES_IMAGE = draw_rectangles((300, 400), ("red", RED), ("blue", BLUE), ("green", GREEN))


class RedPredictor(FakeSegmenter):
    """Predicts red pixels as salient. It blocks while the event `unblocked` is cleared."""

    def __init__(self):
        self.calls, self.unblocked = [], threading.Event()
        self.unblocked.set()

    def __call__(self, image, context=None):
        assert self.unblocked.wait(20)
        rgb = read_image(image).rgb
        self.calls.append("automatic")
        return cv2.inRange(rgb, np.subtract(COLORS["red"], 30), np.add(COLORS["red"], 30))

    @property
    def segmenter(self):
        return self

    @cached_property
    def selector(self):
        selector = Selector(self)
        selector.sam, selector.detector = FakeSam(), FakeDetector()
        return selector


@contextmanager
def run_server(predictor, access=None, load_predictor=None, **limits):
    with open_listener("127.0.0.1", 0) as listener:
        models = ModelPool(predictor, None, load_predictor)
        server = create_server(create_app(models, access or AccessPolicy(), Limits(**limits)))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield get_base_url(listener)
        finally:
            server.should_exit = True
            thread.join()


def encode_image(pixels, file_type="png", **options):
    file = BytesIO()
    Image.fromarray(pixels).save(file, file_type, **options)
    return file.getvalue()


def decode_image(content):
    return np.array(Image.open(BytesIO(content)))


def find_opaque_boxes(alpha):
    """Return the color names of the boxes that are opaque in `alpha`."""
    boxes = {"red": RED, "blue": BLUE, "green": GREEN}
    return {name for name, (x0, y0, x1, y1) in boxes.items() if alpha[y0:y1, x0:x1].mean() > 128}
