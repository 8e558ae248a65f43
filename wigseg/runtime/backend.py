"""The interface between prediction and the library that runs the networks. It imports no torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from wigseg.rendering.learned_matting import MattingPrediction
from wigseg.settings import InferenceSettings

if TYPE_CHECKING:
    from wigseg.models import Refiner


class Context(Protocol):
    """The output of the context branch. Only the backend that made it can take it back."""

    @property
    def logits(self) -> Any:
        """The coarse mask, as a tensor or an array (1, 1, h, w)."""


class Backend(Protocol):
    """Runs a trained model on arrays. `pixels` is uint8 RGB (H, W, 3). Threads can share one."""

    uses_torch: bool
    device: Any  # Has a `type`, such as 'cpu' or 'cuda'.
    settings: InferenceSettings  # The keyword arguments of a call override them.

    @property
    def refiner(self) -> Refiner:
        """For the features that need torch. Another backend raises `WigsegError`."""

    @property
    def prefers_batches(self) -> bool:
        """Whether `predict_masks` is faster on several images than on each alone."""

    def count_threads(self) -> int:
        """Return how many of the CPU's threads the networks keep busy."""

    def describe_settings(self) -> str: ...

    def hash_weights(self, salt: str) -> str: ...

    def encode_context(self, pixels: np.ndarray, **settings: Any) -> Context: ...

    def predict_mask(
        self, pixels: np.ndarray, context: Any = None, prior_logits: np.ndarray | None = None, **settings: Any
    ) -> np.ndarray:
        """Return the foreground probability as uint8 (H, W).

        Args:
            context: The result of `encode_context`. With it, the context branch does not run again.
            prior_logits: float32 (h, w). They cover the image, and replace the coarse mask.
        """

    def predict_masks(self, images: Sequence[Any], **settings: Any) -> list[Any]:
        """As `predict_mask` for each of `images`. With `uses_torch`, a tensor gives a tensor."""

    def run_matting_network(self, rgb: np.ndarray, foreground: np.ndarray) -> MattingPrediction:
        """A `MattingFunction`."""
