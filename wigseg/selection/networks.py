"""The pretrained networks of promptable segmentation, each loaded on first use."""

from functools import cached_property

from wigseg.selection.clip import Clip
from wigseg.selection.detector import Detector
from wigseg.selection.pretrained import NetworkRuntime
from wigseg.selection.sam import Sam
from wigseg.selection.vocabulary import Vocabulary


class PromptNetworks:
    """All images and threads share one instance."""

    def __init__(self, runtime: NetworkRuntime, vocabulary: Vocabulary | None) -> None:
        self.runtime, self.vocabulary = runtime, vocabulary

    @cached_property
    def sam(self) -> Sam:
        return Sam(self.runtime)

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.runtime)

    @cached_property
    def clip(self) -> Clip:
        clip = Clip(self.runtime)
        if self.vocabulary:
            self.vocabulary.validate_clip_hash(clip.weights_hash)
        return clip
