"""The model zoo: loads the included models and users' checkpoints."""

from functools import cache

from wigseg.checkpoints.building import build_trained_model
from wigseg.checkpoints.formats import MATTING_ROLE, MATTING_WEIGHTS_PATH
from wigseg.checkpoints.model_names import DEFAULT_MODEL_URL
from wigseg.io.files import StrPath
from wigseg.models import GraftingSegmentor, MattingNetwork


def load_model(source: StrPath | None = None, encoder_dir: StrPath | None = None) -> GraftingSegmentor:
    """Return the segmentor in the checkpoint `source`, or the default model, in eval mode."""
    return build_trained_model(DEFAULT_MODEL_URL if source is None else source, encoder_dir=encoder_dir)


@cache
def load_matting_network() -> MattingNetwork:
    """Return the matting network that all cut-outs share. It is small enough to stay on the CPU."""
    return build_trained_model(MATTING_WEIGHTS_PATH, MATTING_ROLE)
