"""OWL-ViT (Minderer et al., 2022): from a phrase to boxes."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert, nms

from wigseg.checkpoints.hub import DETECTOR
from wigseg.errors import WigsegError
from wigseg.selection.pretrained import CLIP_STATISTICS, NetworkRuntime
from wigseg.selection.prompt import BoxCoordinates

PROMPT_TEMPLATES = ("{}", "a photo of a {}.")
NMS_IOU_THRESHOLD = 0.3
MAX_DETECTION_COUNT = 12


class BoxProposals(NamedTuple):
    """The detector's output for an image, which is independent of the phrase."""

    features: Tensor  # (1, n, C)
    boxes: Tensor  # (n, 4): x0, y0, x1, y1 in the image's pixels.


class Detection(NamedTuple):
    box: BoxCoordinates
    score: float  # From 0 to 1.


class Detector:
    def __init__(self, runtime: NetworkRuntime) -> None:
        self.runtime = runtime
        with runtime.open_model_directory(DETECTOR) as directory:
            from transformers import CLIPTokenizer

            self.network = runtime.load_transformers_model("OwlViTForObjectDetection", directory)
            self.tokenizer = CLIPTokenizer.from_pretrained(directory)
        self.encode_phrase = lru_cache(64)(self._encode_phrase)  # A batch repeats one phrase.

    def encode_image(self, rgb: np.ndarray) -> BoxProposals:
        """Run the image encoder, which is the slow step, on uint8 `rgb` (H, W, 3)."""
        input_size = self.network.config.vision_config.image_size
        pixels = self.runtime.preprocess_image(rgb, input_size, CLIP_STATISTICS, "bicubic")
        with self.runtime.autocast():
            feature_map = self.network.image_embedder(pixels)[0].float()  # (1, h, w, C)
        features = feature_map.flatten(1, 2)
        boxes = box_convert(self.network.box_predictor(features, feature_map)[0], "cxcywh", "xyxy")
        return BoxProposals(features, boxes.clamp(0, 1) * boxes.new_tensor(rgb.shape[1::-1] * 2))

    def _encode_phrase(self, phrase: str) -> Tensor:
        """The embeddings (1, template count, D) of `phrase` in each template."""
        sentences = [self.tokenizer(template.format(phrase)).input_ids for template in PROMPT_TEMPLATES]
        if max(map(len, sentences)) > self.network.config.text_config.max_position_embeddings:
            raise WigsegError(f"The phrase {phrase!r:.80} is too long. Name the object in a few words.")
        encode, device = self.network.owlvit.get_text_features, self.runtime.device
        return torch.stack([encode(torch.tensor([ids], device=device)).pooler_output for ids in sentences], 1)

    def detect_objects(self, proposals: BoxProposals, phrase: str) -> list[Detection]:
        """The detections by descending score, with no score threshold."""
        features, boxes = proposals
        scores = self.network.class_predictor(features, self.encode_phrase(phrase))[0][0].mean(1).sigmoid()
        scores = scores * (boxes[:, 2:] - boxes[:, :2] > 1).all(1)
        indices = nms(boxes, scores, NMS_IOU_THRESHOLD)[:MAX_DETECTION_COUNT]
        return [Detection(tuple(boxes[i].tolist()), scores[i].item()) for i in indices if scores[i] > 0]
