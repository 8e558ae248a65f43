"""Custom modules, as docs/extending.md describes them."""

import re
import shlex

import numpy as np
import pytest
import torch
from mmseg.registry import MODELS
from torch import nn

from tests.fork_server import run_preloaded
from tests.helpers import ROOT, build_tiny_segmentor, make_scene, make_tiny_config, save_image
from tests.test_segmentor import make_batch
from wigseg import Predictor, WigsegError
from wigseg.checkpoints.formats import to_portable_config, write_weights
from wigseg.models import Context, Decoded, GraftingSegmentor, Refiner
from wigseg.models.losses.definitions import bce_iou_loss

MANUAL = (ROOT / "docs/extending.md").read_text()
FILES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", MANUAL, re.DOTALL))
SMALL_OPTIONS = [
    *("model.context.backbone.name=test_resnet", "optim_wrapper.optimizer.type=AdamW"),
    *("model.view_size=64", "crop_size=64", "model.context.backbone.pretrained=False"),
    *("model.detail.backbone.out_indices=[0,1,2]", "train_cfg.max_epochs=1", "train_dataloader.batch_size=2"),
    *(f"{name}_dataloader.num_workers=0" for name in ("train", "val", "test")),
]


def test_manual_example_runs_as_written(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    for split in ("train", "val", "test"):
        for seed in range(2):
            for suffix, image in zip((".jpg", ".png"), make_scene(seed=seed), strict=True):
                save_image(tmp_path / f"pairs/{split}/{seed}{suffix}", image)
    train, test, predict, export = (shlex.split(line) for line in re.findall(r"^wigseg (.*)", MANUAL, re.M))
    script = "import sys; from wigseg.cli import main; print([main(line) for line in {!r}])"
    printed = run_preloaded(
        "-c",
        script.format([[*line, "--cfg-options", *SMALL_OPTIONS] for line in (train, test)]),
        cwd=tmp_path,
    )
    assert "loss_soft_dice" in printed and "mine (2 images)" in printed and printed.endswith("[0, 0]\n")
    # In a new process, the checkpoint alone must not import the module in the same directory.
    printed = run_preloaded("-c", script.format([predict[:-2], predict, export]), cwd=tmp_path)
    assert printed.endswith("[1, 0, 0]\n") and (tmp_path / "masks/0.png").exists()


def test_manual_banded_module_runs_in_row_chunks(monkeypatch):
    monkeypatch.setattr("wigseg.accelerate.bands.CPU_CHUNK_ELEMENTS", 1024)
    exec(FILES["banded.py"], names := {})
    module, x = names["Smooth"](4).eval(), torch.randn(1, 4, 64, 32)
    with torch.no_grad(), torch.profiler.profile() as profile:
        banded = module(x)
    torch.testing.assert_close(banded, module(x))
    assert sum(event.name == "aten::conv2d" for event in profile.events()) == 4


def test_manual_paper_table_names_existing_code():
    source = "".join(path.read_text() for path in ROOT.glob("wigseg/**/*.py"))
    names = re.findall(r"`([\w./]+)`", MANUAL.partition("## From the papers")[2].partition("| ---")[2])
    for name in set(names) - {"model.losses"}:
        is_defined = re.search(rf"(def|class) {name.rpartition('.')[2]}\b", source)
        assert (ROOT / "wigseg" / name).exists() or is_defined, name


@MODELS.register_module()
class PooledHead(nn.Module):
    def __init__(self, in_channels, in_strides):
        super().__init__()
        self.feature_channels, self.conv = in_channels[-1], nn.Conv2d(in_channels[-1], 1, 1)

    def forward(self, maps):
        return Context(maps[-1], self.conv(maps[-1]))


@MODELS.register_module()
class PixelDecoder(nn.Module):
    def __init__(self, in_channels, in_strides, context_channels, grafting):
        super().__init__()
        self.conv = nn.Conv2d(4 + context_channels, 1, 1)

    def init_weights(self):
        nn.init.constant_(self.conv.bias, 0.25)

    def forward(self, maps, context_at, pixels):
        return Decoded(self.conv(torch.cat([pixels, context_at(1)], dim=1)))


@MODELS.register_module()
class SumGrafting(nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, detail, context):
        return detail + context


@MODELS.register_module()
class LearnedScaleLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, step):
        return bce_iou_loss(self.scale * step.crops.logits, step.crops.masks, step.crops.valid)


@MODELS.register_module()
class InvertedSegmentor(GraftingSegmentor):
    def extract_feat(self, images):
        features, logits = super().extract_feat(images)
        return Context(features, -logits)


@pytest.mark.parametrize(
    ("overrides", "omitted_losses"),
    [
        ({"context_head": {"type": "PooledHead"}}, set()),
        ({"grafting": {"type": "SumGrafting"}}, {"loss_attention"}),
        ({"decoder": {"type": "PixelDecoder"}}, {"loss_attention", "loss_detail_side", "loss_context_side"}),
    ],
)
def test_custom_module_needs_only_documented_interface(overrides, omitted_losses):
    model = build_tiny_segmentor(**overrides)
    model.init_weights()
    losses = model(**make_batch(), mode="loss")
    assert build_tiny_segmentor()(**make_batch(), mode="loss").keys() - losses.keys() == omitted_losses
    assert sum(losses.values()).isfinite()
    assert Refiner(model.eval())(torch.zeros(45, 77, 3, dtype=torch.uint8)).shape == (45, 77)
    assert "decoder" not in overrides or model.decoder.conv.bias == 0.25


def test_loss_weights_apply_from_list_and_by_name():
    losses = [
        {"type": "MaskLoss"},
        {"type": "LearnedScaleLoss", "weight": 3},
        {"type": "MaskLoss", "name": "again"},
    ]
    model = build_tiny_segmentor(losses=losses, train_cfg={"again_weight": 5})
    values = model(**make_batch(), mode="loss")
    assert list(values) == ["loss_mask", "loss_learned_scale", "loss_again"]
    torch.testing.assert_close(torch.stack([*values.values()]), values["loss_mask"] * torch.tensor([1, 3, 5]))
    (sum(values.values()) + sum(x.sum() for x in model.context_head.to_logits.parameters())).backward()
    unused = {
        name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None
    }
    assert not {name for name in unused if name.startswith(("decoder", "objective"))}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"decoder": {"type": "Mine"}}, "'Mine' is not registered.*--import"),
        ({"decoder": {"strid": 8}}, "Decoder cannot be built.*strid"),
        ({"grafting": {"channels": 8}}, "channels cannot be set"),
        ({"losses": [{"type": "MaskLoss"}] * 2}, "two losses called 'mask'"),
        ({"train_cfg": {"egde_weight": 1}}, "egde_weight belongs to no loss"),
        ({"train_cfg": {"rehears": 1}}, "'rehears' is not a training setting"),
        ({"test_cfg": {"tile": 0}}, "tile must be"),
    ],
)
def test_segmentor_invalid_config_reports_cause(overrides, cause):
    with pytest.raises(WigsegError, match=cause):
        build_tiny_segmentor(**overrides)


def test_segmentor_subclass_predicts_and_exports_without_losses(tmp_path):
    overrides = {"type": "InvertedSegmentor", "test_cfg": {"precision": "float32"}}
    model = build_tiny_segmentor(**overrides, losses=[{"type": "LearnedScaleLoss"}]).eval()
    config = to_portable_config(make_tiny_config(**overrides)) | {"losses": [{"type": "NotInstalledLoss"}]}
    config["train_cfg"] = {"not_installed_weight": 2}
    torch.save({"meta": {"model": config}, "state_dict": model.state_dict()}, tmp_path / "custom.pth")
    write_weights(tmp_path / "custom.pth", tmp_path / "custom.safetensors")
    image = make_scene()[0]
    expected = Refiner(model)(torch.from_numpy(image)).numpy()
    assert np.array_equal(Predictor(tmp_path / "custom.pth")(image), expected)
    assert np.abs(Predictor(tmp_path / "custom.safetensors")(image) / 255 - expected / 255).mean() < 0.002


def make_timm_config(name, **options):
    return {"type": "TimmEncoder", "name": name, "out_indices": (0, 1, 2), **options}


BACKBONES = {
    "timm ConvNeXt": make_timm_config("test_convnext"),
    "timm Swin": make_timm_config("swin_tiny_patch4_window7_224"),
    "timm ResNet": make_timm_config("test_resnet", out_indices=(1, 2, 3)),
    "mmseg Swin": {
        "type": "SwinTransformer",
        "embed_dims": 12,
        "depths": (2, 2, 1, 1),
        "num_heads": (1,) * 4,
    },
    "mmseg MiT": {"type": "MixVisionTransformer", "embed_dims": 8, "num_layers": (1,) * 4},
    "mmseg ResNet": {"type": "ResNetV1c", "depth": 18, "base_channels": 8, "stem_channels": 8},
}


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_works_in_both_branches(name):
    branch = {"backbone": BACKBONES[name]}
    model = build_tiny_segmentor(
        context=branch, detail=branch, view_size=72, test_cfg={"passes": (50,), "tile": 20}
    )
    model.init_weights()
    sum(model(**make_batch(), mode="loss").values()).backward()
    first_conv = next(layer for layer in model.detail.modules() if isinstance(layer, nn.Conv2d))
    assert first_conv.weight.grad[:, 3].any()  # The prior is its fourth input channel.
    for shape in ((45, 77), (1, 1), (130, 99)):
        assert Refiner(model.eval())(torch.zeros(*shape, 3, dtype=torch.uint8)).shape == shape


@pytest.mark.parametrize(
    ("branch_name", "backbone", "cause"),
    [
        ("detail", make_timm_config("test_vit"), "strides 4, 8, 16"),
        ("detail", make_timm_config("swin_tiny_patch4_window7_224", img_size=224), "accept any input size"),
        ("context", make_timm_config("swin_tiny_patch4_window7_224", img_size=224), "view_size"),
    ],
)
def test_incompatible_backbone_is_rejected_at_build(branch_name, backbone, cause):
    with pytest.raises(WigsegError, match=cause):
        build_tiny_segmentor(**{branch_name: {"backbone": backbone}})
