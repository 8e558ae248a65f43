"""The interface through which batch jobs and tracking get their models."""

from typing import TYPE_CHECKING, Protocol

from wigseg.runtime.backend import Backend
from wigseg.runtime.image_segmenter import ImageSegmenter

if TYPE_CHECKING:  # Importing it is slow, and most runs have no prompt.
    from wigseg.selection.selector import Selector


class ModelProvider(Protocol):
    backend: Backend
    segmenter: ImageSegmenter

    @property
    def selector(self) -> Selector:
        """Built on first use. Raises without the extra 'select'."""

    def compute_hash(self) -> str:
        """A hash of the weights, settings and vocabulary. Equal hashes give equal masks."""
