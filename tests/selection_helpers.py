"""Tiny and fake versions of the networks of promptable segmentation."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import torch

from wigseg.checkpoints import hub
from wigseg.runtime.image_segmenter import ImageSegmenter
from wigseg.runtime.matting import run_matting_network
from wigseg.selection.detector import Detection
from wigseg.selection.sam import MaskProposals, WindowEmbedding
from wigseg.selection.selector import Selector

COLORS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}


def write_tiny_networks(directory):
    """The real architectures with few random weights, in the layout of `encoder_dir`."""
    import open_clip
    import safetensors.torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    torch.manual_seed(0)
    widths = [8, 16, 32, 64]
    hiera = {"hidden_size": 8, "embed_dim_per_stage": widths, "blocks_per_stage": [1, 1, 1, 1]}
    sam = transformers.Sam2Config(
        vision_config={
            "backbone_config": transformers.Sam2HieraDetConfig(
                **hiera, image_size=[128, 128], global_attention_blocks=[]
            ),
            "backbone_channel_list": widths[::-1],
            "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
            "fpn_hidden_size": 32,
        },
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "iou_head_hidden_dim": 16},
        initializer_range=0.3,
    )
    transformers.Sam2Model(sam).save_pretrained(directory / hub.SAM.name)

    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    encoder_config = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = {
        "vocab_size": len(tokens),
        "max_position_embeddings": 32,
        "bos_token_id": 512,
        "eos_token_id": 513,
    }
    config = transformers.OwlViTConfig(
        text_config=encoder_config | text,
        vision_config=encoder_config | {"image_size": 128},
        projection_dim=16,
    )
    detector = transformers.OwlViTForObjectDetection(config)
    for weights in (*detector.box_head.parameters(), *detector.class_head.parameters()):
        torch.nn.init.normal_(weights, std=0.15)
    detector.save_pretrained(model_directory := directory / hub.DETECTOR.name)
    (model_directory / "vocab.json").write_text(
        json.dumps({token: index for index, token in enumerate(tokens)})
    )
    (model_directory / "merges.txt").write_text("#version: 0.2\n")

    clip = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 32, "head_width": 4, "patch_size": 16},
        "text_cfg": {"width": 32, "heads": 2, "layers": 2},
        "init_logit_scale": 3.5,
    }
    (model_directory := directory / hub.CLIP.name).mkdir()
    (model_directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": clip}))
    weights = open_clip.CLIP(**clip).state_dict()
    # Amplified, so that the output depends on the image.
    weights["visual.transformer.resblocks.0.attn.out_proj.weight"] *= 30
    safetensors.torch.save_file(weights, model_directory / "open_clip_model.safetensors")
    return directory


def draw_rectangles(shape, *rectangles):
    """A gray image with uniform rectangles, each (color, box)."""
    image = np.full((*shape, 3), 128, np.uint8)
    for color, (x0, y0, x1, y1) in rectangles:
        image[y0:y1, x0:x1] = COLORS[color]
    return image


def find_color_component(rgb, x, y):
    """The connected component of the color at (x, y)."""
    labels = cv2.connectedComponents(cv2.inRange(rgb, rgb[int(y), int(x)], rgb[int(y), int(x)]))[1]
    return labels == labels[int(y), int(x)]


class FakeSam:
    """Selects the color component at a box's center and at each point, on a grid as coarse as SAM's."""

    input_size = 1024

    def __init__(self):
        self.windows = []

    def encode_window(self, rgb, window):
        self.windows.append(window)
        return WindowEmbedding([rgb], window)

    def predict_masks(self, embedding, prompt, prior_logits=None, multimask=False):
        (rgb,), (x0, y0, x1, y1) = embedding
        center = [np.reshape(prompt.box, (2, 2)).mean(0)] if prompt.box else []
        region = np.any([find_color_component(rgb, *point) for point in (*center, *prompt.points)], axis=0)
        coverage = cv2.resize(
            region[y0:y1, x0:x1].astype(np.float32), (256, 256), interpolation=cv2.INTER_AREA
        )
        return MaskProposals(40 * coverage[None] - 20, np.ones(1))


class FakeDetector:
    """Detects every component of the color that a phrase begins with. Anything else scores low."""

    def encode_image(self, rgb):
        return rgb

    def encode_phrase(self, phrase):
        return phrase

    def detect_objects(self, rgb, phrase):
        detections = []
        for name, color in COLORS.items():
            for x, y, w, h, _ in cv2.connectedComponentsWithStats(cv2.inRange(rgb, color, color))[2][1:]:
                detections.append(Detection((x, y, x + w, y + h), 0.6 if phrase.startswith(name) else 0.03))
        return sorted(detections, key=lambda detection: -detection.score)


class FakeSegmenter(ImageSegmenter):
    """Returns a fixed mask. Its refiner only upsamples the prior logits."""

    device = torch.device("cpu")
    backend = SimpleNamespace(
        prefers_batches=False,
        refiner=SimpleNamespace(dtype=torch.float32),
        uses_torch=True,
        predict_mask=lambda pixels, context, prior_logits, **settings: (prior_logits > 0) * np.uint8(255),
        run_matting_network=run_matting_network,
    )

    def __init__(self, automatic_mask):
        self.automatic_mask, self.calls = automatic_mask, []

    def encode_context(self, rgb):
        self.calls.append("encode_context")

    def __call__(self, rgb, context):
        return self.automatic_mask.copy()

    def _run_refiner(self, image, context, prior_logits):
        self.calls.append("refine")
        return (cv2.resize(prior_logits, image.rgb.shape[1::-1]) > 0) * np.uint8(255)


def build_fake_selector(automatic_mask):
    selector = Selector(FakeSegmenter(automatic_mask))
    selector.sam, selector.detector = FakeSam(), FakeDetector()
    return selector
