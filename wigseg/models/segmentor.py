"""The segmentor: a context branch selects the object, and a detail branch refines its boundary."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.models import BaseSegmentor
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from wigseg.checkpoints.formats import load_weights, read_weights
from wigseg.errors import WigsegError
from wigseg.models.backbones.wignet import WiGNet
from wigseg.models.branch import ContextBranch, DetailBranch
from wigseg.models.builder import build_module
from wigseg.models.cnn_branch import KEY_CHANNELS, CnnBranch
from wigseg.models.heads.context_head import Context, ContextHead, ContextList, ContextWithoutCnn
from wigseg.models.heads.decoder import Decoded, Decoder
from wigseg.models.heads.grafting import Grafting
from wigseg.models.heads.multi_mask_head import MultiMaskContext
from wigseg.models.heads.part_consensus import PartConsensus
from wigseg.models.heads.wide_grafting import WideGrafting, sample_context
from wigseg.models.losses import AttentionLoss, CoarseLoss, CropStep, MultiMaskLoss, SideLoss, Step
from wigseg.models.losses.objective import DEFAULT_LOSSES, Objective
from wigseg.models.priors import CropBatch, compute_ignore_mask, compute_training_prior
from wigseg.models.refinement.refiner import Refiner
from wigseg.ops.sampling import resize_images
from wigseg.ops.sparse_planes import SparsePlanes, stack_planes
from wigseg.settings import InferenceSettings, TrainSettings


def stack_samples(batch: dict[str, Any]) -> dict[str, Tensor]:
    """mmengine's `default_collate` has stacked the samples already, and its `pseudo_collate` has not."""
    lists = {name: x for name, x in batch.items() if not isinstance(x, Tensor)}
    return batch | {
        name: stack_planes(x) if isinstance(x[0], SparsePlanes) else torch.stack(x)
        for name, x in lists.items()
    }


def _sample_features(context: Context, boxes: Tensor, *geometry: Any) -> Tensor:
    """As `sample_context`, for any `context`."""
    if not isinstance(context, ContextList):
        return sample_context(context.features, boxes, *geometry)
    parts = zip(context.feature_maps, boxes.split(context.crop_counts, dim=1), strict=True)
    return torch.cat([sample_context(features, image_boxes, *geometry) for features, image_boxes in parts])


@MODELS.register_module()
class GraftingSegmentor(BaseSegmentor):
    """Trains on native-resolution crops with the full image as context, and predicts at native resolution.

    Args:
        context, detail: The arguments of each branch. Without `detail`, the coarse mask is the result.
        view_size: The height and width of the context branch's input.
        context_head, decoder, grafting: The configs of those modules; `type` selects a custom class.
        losses: The configs of the losses.
        coarse_gain: Scales the coarse logits that become the first prior. A detail branch trained with
            `SimulateDoubt` preserves uncertainty, so this sets the mask's contrast.
        init_cfg: `dict(type='Pretrained', checkpoint=...)` loads the context branch and its head, or the
            submodules that the key `parts` names. A list of these loads from several checkpoints.
        cnn: The arguments of a `CnnBranch`. Its features are then grafted instead of the context's, and
            the context provides only the coarse mask.
        use_prior: If False, as in PGNet, the decoder predicts the mask from the two branches' features alone.
        part_consensus: The arguments of a `PartConsensus`, which corrects the coarse mask in inference.
    """

    is_saliency_segmentor = True  # Identifies this class and its subclasses to `wigseg.checkpoints.formats`.

    def __init__(
        self,
        context: dict,
        view_size: int,
        detail: dict | None = None,
        context_head: dict | None = None,
        decoder: dict | None = None,
        grafting: dict | None = None,
        losses: Sequence[dict] = DEFAULT_LOSSES,
        coarse_gain: float = 1.0,
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
        cnn: dict | None = None,
        use_prior: bool = True,
        part_consensus: dict | None = None,
    ) -> None:
        super().__init__(init_cfg=init_cfg)
        if type(self).encode_decode is not GraftingSegmentor.encode_decode:
            raise WigsegError(
                f"{type(self).__name__} overrides encode_decode, which training and prediction never call. "
                "Override extract_feat or decode, which both do."
            )
        self.view_size, self.coarse_gain, self.use_prior = view_size, coarse_gain, use_prior
        self.train_cfg = TrainSettings.from_config(train_cfg or {})
        self.test_cfg = InferenceSettings().replace_settings(**test_cfg or {})
        self.context = build_module(context, ContextBranch, view_size=view_size)
        self.context_head = build_module(
            context_head, ContextHead, in_channels=self.context.channels, in_strides=self.context.strides
        )
        self.part_consensus = None if part_consensus is None else build_module(part_consensus, PartConsensus)
        self.detail = build_module(detail, DetailBranch) if detail else None
        self.cnn: CnnBranch | None = None
        if self.detail:
            self.decoder = build_module(
                decoder,
                Decoder,
                in_channels=self.detail.channels,
                in_strides=self.detail.strides,
                context_channels=KEY_CHANNELS if cnn else self.context_head.feature_channels,
                grafting=grafting,
            )
            if cnn:
                self._add_cnn(cnn, self.detail)
        excluded = [CoarseLoss, MultiMaskLoss] if self.train_cfg.freeze_context else []
        self.objective = Objective(losses, self.train_cfg.loss_weights, excluded_types=excluded)
        self._configure_layers()
        self.train()

    def _add_cnn(self, config: dict, detail: DetailBranch) -> None:
        shapes = {"detail_channels": detail.channels, "detail_strides": detail.strides}
        self.cnn = cnn = build_module(config, CnnBranch, **shapes, stride=self.decoder.stride)
        if isinstance(getattr(self.decoder, "grafting", None), WideGrafting):
            raise WigsegError("WideGrafting reads outside the crop, where model.cnn has no features")
        if cnn.joins == "stages" and not isinstance(detail.backbone, WiGNet):
            raise WigsegError(
                f"Only WiGNet supports model.cnn.joins='stages', and the detail backbone is "
                f"{type(detail.backbone).__name__}. Set model.cnn.joins='maps'."
            )

    def _configure_layers(self) -> None:
        # Layers that only a missing loss reads are frozen: distributed training expects every gradient.
        for module in self.modules():
            if isinstance(module, Grafting) and not self.objective.has_loss(AttentionLoss):
                module.matrix_convs.requires_grad_(False)
            if isinstance(module, Decoder) and not self.objective.has_loss(SideLoss):
                nn.ModuleList([module.detail_side, module.context_side]).requires_grad_(False)
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and self.train_cfg.norm_momentum:
                module.momentum = self.train_cfg.norm_momentum

    def init_weights(self) -> None:
        """Load the submodules that `init_cfg` names, and call `init_weights` of the others that have it."""
        init_configs: list[Any] = self.init_cfg if isinstance(self.init_cfg, list) else [self.init_cfg or {}]
        sources = {
            name: config.get("checkpoint")
            for config in init_configs
            for name in config.get("parts", ("context", "context_head"))
        }
        if unknown := sources.keys() - dict(self.named_children()).keys():
            raise WigsegError(f"model.init_cfg.parts names {min(unknown)!r}, which this model does not have")
        for name, module in self.named_children():
            if source := sources.get(name):
                load_weights(module, read_weights(source, name), source)
            elif callable(init_weights := getattr(module, "init_weights", None)):
                init_weights()

    def train(self, mode: bool = True) -> GraftingSegmentor:
        super().train(mode)
        if self.train_cfg.freeze_context:
            for module in (self.context, self.context_head):
                module.eval().requires_grad_(False)
        return self

    @property
    def can_mix_images(self) -> bool:
        """Whether a batch may have crops of several images. A subclass may expect one `context` for all."""
        names = ("extract_feat", "decode", "refine_crops")
        return all(getattr(type(self), name) is getattr(GraftingSegmentor, name) for name in names)

    def extract_feat(self, images: Tensor, size: int | None = None) -> Context:
        """Run the context branch on RGB (B, 3, H, W) from 0 to 255, resized to `size`² or `view_size`²."""
        inputs = resize_images(images, [size or self.view_size] * 2)
        feature_maps = self.context(inputs, use_cache=self.training)
        features, logits = context = self.context_head(feature_maps)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.part_consensus and not self.training:
            return Context(features, self.part_consensus(feature_maps[-1], logits))
        return context if isinstance(context, MultiMaskContext) else Context(features, logits)

    def decode(self, context: Context, crops: Tensor, prior: Tensor, boxes: Tensor) -> Decoded:
        """Run the detail branch and the decoder on RGB crops (B·n, 3, H, W), with boxes (B, n, 4)."""
        if self.use_prior:
            return self._decode_with_prior(context, crops, prior, boxes)
        decoded = self._decode_with_prior(context, crops, torch.zeros_like(prior), boxes)
        return decoded._replace(correction=decoded.correction - prior)  # Every caller adds the prior.

    def _decode_with_prior(self, context: Context, crops: Tensor, prior: Tensor, boxes: Tensor) -> Decoded:
        assert self.detail is not None
        pixels = self.detail.pixels(crops, prior)
        if self.cnn is None:
            context_at = partial(_sample_features, context, boxes, crops.shape[2:])
            return self.decoder(self.detail(pixels), context_at, pixels)
        run_cnn = self.cnn.create_zero_features if isinstance(context, ContextWithoutCnn) else self.cnn
        additions, keys = run_cnn(crops)
        if self.cnn.joins == "stages":
            return self.decoder(self.detail(pixels, additions), lambda _: keys, pixels)
        feature_maps = self.detail(pixels)
        feature_maps[: len(additions)] = map(torch.add, feature_maps, additions)
        return self.decoder(feature_maps, lambda _: keys, pixels)

    def refine_crops(self, context: Context, crops: Tensor, prior: Tensor, boxes: Tensor) -> Tensor:
        """As `decode`, but return the corrected logits (B·n, 1, H, W)."""
        return prior + self.decode(context, crops, prior, boxes).correction

    def loss(
        self, inputs: dict[str, list[Tensor]], data_samples: dict[str, list[Tensor]]
    ) -> dict[str, Tensor]:
        """Return the losses of a batch from `PackCrops`."""
        batch, extract_feat = stack_samples(inputs | data_samples), self.extract_feat
        if sizes := self.train_cfg.view_sizes:
            size = random.choice(sizes)
            batch |= {name: resize_images(batch[name], (size, size)) for name in ("view", "view_mask")}
            extract_feat = partial(extract_feat, size=size)
        feature_maps: list[Tensor] = []
        with self.context.register_forward_hook(lambda _, __, output: feature_maps.extend(output)):
            context = extract_feat(batch["view"])
        crops = self._decode_training_crops(context, batch) if self.detail and "crops" in batch else None
        return self.objective(Step(batch, context, crops, feature_maps))

    def _decode_training_crops(self, context: Context, batch: dict[str, Tensor]) -> CropStep:
        crops = CropBatch.from_batch(batch, self.train_cfg.crop_sizes)
        coarse_logits, refine = self.coarse_gain * context.logits, partial(self._refine_in_eval_mode, context)
        prior = compute_training_prior(crops, coarse_logits, self.train_cfg.rehearse, refine)
        decoded = self.decode(context, crops.images, prior, crops.boxes)
        valid, min_width = crops.valid, self.train_cfg.widest_error
        if min_width:
            valid = valid * (1 - compute_ignore_mask(prior, crops.masks, min_width))
        return CropStep(crops.images, crops.masks, valid, prior, decoded, self.test_cfg.sure)

    @torch.no_grad()
    def _refine_in_eval_mode(self, context: Context, crops: Tensor, prior: Tensor, boxes: Tensor) -> Tensor:
        was_training = self.training
        refined = self.eval().refine_crops(context, crops, prior, boxes)
        self.train(was_training)
        torch.clear_autocast_cache()  # The cached weight casts have no gradient history.
        return refined

    def encode_decode(self, images: Tensor, batch_img_metas: Any = None) -> Tensor:
        """RGB (B, 3, H, W) from 0 to 255 -> logits (B, 1, H, W), from the global pass and dense passes."""
        return Refiner(self, dense=True, second_look=False, cnn_side=None).compute_logits(images)

    def _forward(self, inputs: Tensor, data_samples: Any = None) -> Tensor:
        return self.encode_decode(inputs)

    def predict(self, inputs: Sequence[Tensor], data_samples: Sequence[SegDataSample]) -> list[SegDataSample]:
        for mask, sample in zip(Refiner(self).predict_batch(inputs), data_samples, strict=True):
            sample.pred_saliency = PixelData(data=mask[None])
        return list(data_samples)
