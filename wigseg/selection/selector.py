"""The entry point of promptable segmentation."""

from wigseg.io.files import StrPath
from wigseg.io.images import ImageSource, read_image
from wigseg.runtime.image_segmenter import ImageSegmenter
from wigseg.selection.extra import require_select_extra
from wigseg.selection.networks import PromptNetworks
from wigseg.selection.pretrained import NetworkRuntime
from wigseg.selection.prompt import Prompt
from wigseg.selection.selection import Selection
from wigseg.selection.vocabulary import Vocabulary


class Selector(PromptNetworks):
    """Opens images for prompts. Threads can share one.

    Args:
        segmenter: Computes the automatic mask and refines boundaries. The networks use its device and dtype.
        vocabulary: A file from `wigseg train gipcol`, for phrases and descriptions.
        encoder_dir: A directory with a subdirectory for each network, instead of the Hugging Face hub.
    """

    def __init__(
        self, segmenter: ImageSegmenter, vocabulary: StrPath | None = None, encoder_dir: StrPath | None = None
    ) -> None:
        require_select_extra()
        runtime = NetworkRuntime(segmenter.device, segmenter.backend.refiner.dtype, encoder_dir)
        super().__init__(runtime, None if vocabulary is None else Vocabulary.load(vocabulary))
        self.segmenter = segmenter

    def load_networks(self, prompt: Prompt, describe: bool = False) -> None:
        """Load what `prompt` needs and validate its phrase, so that a batch fails once, not per image."""
        if prompt.phrase:
            query = self.vocabulary.parse_phrase(prompt.phrase).object if self.vocabulary else prompt.phrase
            self.detector.encode_phrase(query)
        if prompt:
            _ = self.sam
        if describe or (prompt.phrase and self.vocabulary):
            _ = self.clip

    def open(self, image: ImageSource) -> Selection:
        """`image` has any form that a `Predictor` accepts."""
        return Selection(self.segmenter, lambda: self, read_image(image))
