"""One uploaded image, with its embedding and its cached masks."""

from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from wigseg.io.decoders import open_image
from wigseg.io.images import decode_image, get_header
from wigseg.selection import Correction, Prompt
from wigseg.selection.selection import Selection
from wigseg.serve.fields import Upload
from wigseg.serve.model_pool import ModelPool


class MaskRequest(NamedTuple):
    """What a mask depends on: `corrections` apply in order to the union of the masks of `prompts`."""

    model_name: str | None
    prompts: list[Prompt]
    corrections: list[Correction]

    def convert_points_to_corrections(self) -> MaskRequest:
        """A prompt's point can select another object. As a correction, it only adds or removes."""
        clicks = [Correction("add", point) for prompt in self.prompts for point in prompt.points]
        clicks += [Correction("remove", point) for point in self.prompts[0].exclude]
        prompts = [Prompt(prompt.box, phrase=prompt.phrase) for prompt in self.prompts]
        return MaskRequest(self.model_name, prompts, clicks + self.corrections)


class ImageSession:
    """The constructor decodes the image. The methods run the networks, so call them on the model thread.

    Args:
        expects_prompts: Keep the automatic mask's intermediate results, for reuse by later prompts.
    """

    def __init__(self, models: ModelPool, upload: Upload, expects_prompts: bool = False) -> None:
        with open_image(upload.content, upload.name) as handle:
            self.image, self.header = decode_image(handle), get_header(handle)
        self._models, self.expects_prompts = models, expects_prompts
        self._predictor = models.default_predictor
        self._masks: dict[Prompt, np.ndarray] = {}
        # The mask after each correction of `_masks`, so that undo runs no network. Masks compress very well.
        self._steps: list[tuple[Correction, bytes]] = []

    @cached_property
    def _selection(self) -> Selection:
        default_predictor = self._models.default_predictor  # All models share its SAM.
        return Selection(self._predictor.segmenter, lambda: default_predictor.selector, self.image)

    def _switch_model(self, name: str | None) -> None:
        if (predictor := self._models.get_predictor(name)) is not self._predictor:
            self._predictor, self._masks, self._steps = predictor, {}, []
            vars(self).pop("_selection", None)

    def predict_mask(self, request: MaskRequest) -> np.ndarray:
        """Return uint8 (H, W). The steps are cached for the next request."""
        self._switch_model(request.model_name)
        if self._masks.keys() != set(request.prompts):
            self._masks = {
                prompt: self._masks[prompt] if prompt in self._masks else self._predict_single_mask(prompt)
                for prompt in request.prompts
            }
            self._steps = []
        return self._apply_corrections(reduce(np.maximum, self._masks.values()), request.corrections)

    def _predict_single_mask(self, prompt: Prompt) -> np.ndarray:
        if prompt or self.expects_prompts:
            return self._selection.mask(prompt)
        return self._predictor(self.image)

    def _apply_corrections(self, mask: np.ndarray, corrections: list[Correction]) -> np.ndarray:
        cached_count = 0
        for correction, (cached_correction, _) in zip(corrections, self._steps, strict=False):
            if correction != cached_correction:
                break
            cached_count += 1
        if cached_count:
            pixels = bytearray(isal_zlib.decompress(self._steps[cached_count - 1][1]))
            mask = np.frombuffer(pixels, np.uint8).reshape(mask.shape)
        for index, correction in enumerate(corrections[cached_count:], cached_count):
            mask = self._selection.correct_mask(mask, correction)
            self._steps[index:] = [(correction, isal_zlib.compress(mask.tobytes(), 1))]
        return mask

    def refine_mask(self, input_mask: np.ndarray, request: MaskRequest) -> np.ndarray:
        self._switch_model(request.model_name)
        mask = self._predictor(self.image, mask=input_mask)
        return (
            reduce(self._selection.correct_mask, request.corrections, mask) if request.corrections else mask
        )

    def predict_preview(self, request: MaskRequest) -> np.ndarray:
        """Return a coarse, low-resolution mask. An empty request computes the image embedding."""
        self._switch_model(request.model_name)
        if request.corrections:
            *previous, last = request.corrections
            mask = self.predict_mask(request._replace(corrections=previous))
            return self._selection.preview_correction(mask, last)
        if not any(request.prompts):
            self._selection.embed()
        return np.maximum.reduce([self._selection.preview(prompt) for prompt in request.prompts])
