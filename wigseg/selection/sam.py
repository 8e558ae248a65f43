"""SAM 2.1 (Ravi et al., 2024): from a box and clicks to coarse masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wigseg.checkpoints.hub import SAM
from wigseg.selection.pretrained import IMAGENET_STATISTICS, NetworkRuntime
from wigseg.selection.prompt import BoxCoordinates, Prompt

NEGATIVE_LABEL, POSITIVE_LABEL, BOX_START_LABEL, BOX_END_LABEL = range(4)


class WindowEmbedding(NamedTuple):
    feature_maps: Sequence[Tensor]  # (1, C, input_size / s, input_size / s) for s = 4, 8 and 16.
    window: BoxCoordinates  # The crop of the image that they cover.


class MaskProposals(NamedTuple):
    logits: np.ndarray  # (n, G, G): SAM's square grid covers the window, whatever its aspect ratio.
    predicted_iou: np.ndarray  # (n,)


class Sam:
    def __init__(self, runtime: NetworkRuntime) -> None:
        self.runtime = runtime
        with runtime.open_model_directory(SAM) as directory:
            self.network = runtime.load_transformers_model("Sam2Model", directory)
        self.input_size = self.network.config.prompt_encoder_config.image_size
        self._positional_embeddings = self.network.get_image_wide_positional_embeddings()

    def encode_window(self, rgb: np.ndarray, window: BoxCoordinates) -> WindowEmbedding:
        """Run the image encoder, which is the slow step, on `window` of uint8 `rgb` (H, W, 3)."""
        x0, y0, x1, y1 = map(int, window)
        with self.runtime.autocast():
            pixels = self.runtime.preprocess_image(rgb[y0:y1, x0:x1], self.input_size, IMAGENET_STATISTICS)
            return WindowEmbedding(self.network.get_image_embeddings(pixels), window)

    def predict_masks(
        self,
        embedding: WindowEmbedding,
        prompt: Prompt,
        prior_logits: np.ndarray | None = None,
        multimask: bool = False,
    ) -> MaskProposals:
        """One mask for the prompt's box and clicks, or with `multimask` three: object, part and subpart.

        Args:
            prior_logits: (G, G): the mask that `prompt` corrects.
        """
        rows = [(*point, POSITIVE_LABEL) for point in prompt.points]
        rows += [(*point, NEGATIVE_LABEL) for point in prompt.exclude]
        if prompt.box:
            rows += [(*prompt.box[:2], BOX_START_LABEL), (*prompt.box[2:], BOX_END_LABEL)]
        clicks = self._positional_embeddings.new_tensor(rows)[None, None]  # (1, 1, n, 3)
        start, end = clicks.new_tensor(embedding.window).view(2, 2)
        points = (clicks[..., :2] - start) / (end - start) * self.input_size
        masks = None if prior_logits is None else torch.from_numpy(prior_logits).to(clicks)[None, None]
        # Outside autocast: bfloat16 would move a click by several pixels.
        sparse, dense = self.network.get_prompt_embeddings(points, clicks[..., 2].long(), None, masks)
        with self.runtime.autocast():
            logits, predicted_iou, *_ = self.network.mask_decoder(
                image_embeddings=embedding.feature_maps[-1],
                image_positional_embeddings=self._positional_embeddings,
                sparse_prompt_embeddings=sparse,
                dense_prompt_embeddings=dense,
                multimask_output=multimask,
                high_resolution_features=embedding.feature_maps[:-1],
            )
        return MaskProposals(logits[0, 0].float().cpu().numpy(), predicted_iou[0, 0].float().cpu().numpy())
