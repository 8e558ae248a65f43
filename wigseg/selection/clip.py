"""Frozen CLIP (Radford et al., 2021): objects and sentences as unit vectors in one embedding space."""

import hashlib
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wigseg.checkpoints.hub import CLIP
from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import find_bounding_box
from wigseg.selection.pretrained import CLIP_STATISTICS, NetworkRuntime

BACKGROUND_GRAY = 128
CROP_MARGIN = 0.05  # Around an object's box, as a fraction of its long edge.


def crop_object(rgb: np.ndarray, mask: np.ndarray, size: int) -> np.ndarray:
    """The object centered on gray, as uint8 (size, size, 3). `mask` is uint8 (H, W), and not empty."""
    x0, y0, x1, y1 = find_bounding_box(mask > MASK_THRESHOLD)
    roi = np.s_[y0:y1, x0:x1]
    scale = size / (max(mask[roi].shape) * (1 + 2 * CROP_MARGIN))
    height, width = (max(round(length * scale), 1) for length in mask[roi].shape)
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    colors, alpha = (cv2.resize(array[roi], (width, height), interpolation=method) for array in (rgb, mask))
    crop = np.full((size, size, 3), BACKGROUND_GRAY, np.uint8)
    left, top = (size - width) // 2, (size - height) // 2
    blended = BACKGROUND_GRAY + (colors.astype(np.float32) - BACKGROUND_GRAY) * (alpha[..., None] / 255)
    crop[top : top + height, left : left + width] = blended.round()
    return crop


class Clip:
    def __init__(self, runtime: NetworkRuntime) -> None:
        self.runtime = runtime
        with runtime.open_model_directory(CLIP) as directory:
            import open_clip

            self.network = open_clip.create_model(f"local-dir:{directory}", device=runtime.device)
        self.network.requires_grad_(False).eval()
        self.tokenizer = open_clip.SimpleTokenizer()
        self.input_size = self.network.visual.image_size[0]
        self.temperature = 1 / self.network.logit_scale.exp().item()
        # Any fine-tuning changes the projections, so they identify the weights.
        projections = torch.cat([self.network.text_projection, self.network.visual.proj]).half()
        self.weights_hash = hashlib.sha256(projections.cpu().numpy().tobytes()).hexdigest()

    def encode_crops(self, crops: Sequence[np.ndarray]) -> Tensor:
        """Results of `crop_object` -> (n, D)."""
        inputs = [self.runtime.preprocess_image(crop, self.input_size, CLIP_STATISTICS) for crop in crops]
        with self.runtime.autocast():
            return functional.normalize(self.network.encode_image(torch.cat(inputs)).float(), dim=1)

    def encode_object(self, rgb: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """An image and its mask, as for `crop_object` -> (D,)."""
        return self.encode_crops([crop_object(rgb, mask, self.input_size)])[0].cpu().numpy()

    def embed_tokens(self, text: str) -> Tensor:
        """The embeddings (n, C) of the tokens of `text`."""
        return self.network.token_embedding.weight[self.tokenizer.encode(text)]

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        """Sentences as token embeddings (n, L, C), without start and end tokens -> (n, D).

        open_clip accepts only token IDs, and pads them to 77. With causal attention, padding has no effect.
        """
        network, special_ids = self.network, [self.tokenizer.sot_token_id, self.tokenizer.eot_token_id]
        start, end = network.token_embedding.weight[special_ids].expand(len(tokens), 2, -1).split(1, dim=1)
        x = torch.cat([start, tokens, end], dim=1)
        length = x.shape[1]
        with self.runtime.autocast():
            x = x + network.positional_embedding[:length]
            x = network.transformer(x, attn_mask=network.attn_mask[:length, :length])
        return functional.normalize(network.ln_final(x[:, -1].float()) @ network.text_projection, dim=1)
