"""PGNet against its authors' implementation (iCVTEAM/PGNet).

pgnet_vectors.npz has the keys and shapes of their model, and its float64 outputs and losses for the weights
of `draw_weight` and the inputs below.
"""

import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import ROOT, run_cli, save_image, write_samples
from wigseg.runtime.zoo import load_model

VECTORS = np.load(ROOT / "tests/pgnet_vectors.npz")
SIZE = 96
IMAGES = np.random.default_rng(0).integers(256, size=(2, 3, SIZE, SIZE), dtype=np.uint8)
Y, X = np.indices((SIZE, SIZE))
MASKS = np.stack([np.hypot(Y - 40, X - 55) < 25, (Y > 30) & (X < 44)])[:, None] * np.uint8(255)


def draw_weight(key, shape):
    if key.endswith(("num_batches_tracked", "relative_position_index", "atten_mask")):
        return np.zeros(shape, np.int64)
    values = np.random.default_rng(zlib.crc32(key.encode())).random(shape, np.float32) - 0.5
    if len(shape) > 1:
        return values * np.float32(3 * np.prod(shape[1:]) ** -0.5)
    return values + 1 if key.endswith(("weight", "running_var")) else values / 4


@pytest.fixture(scope="module")
def authors_checkpoint(tmp_path_factory):
    """As their training script saves it: no extension, and the prefix of DistributedDataParallel."""
    rows = map(str.split, str(VECTORS["keys"]).splitlines())
    state = {f"module.{key}": torch.from_numpy(draw_weight(key, [*map(int, shape)])) for key, *shape in rows}
    torch.save(state, path := tmp_path_factory.mktemp("pgnet") / "model-32")
    return path


@pytest.fixture
def skip_initialization(monkeypatch):
    """Drawing Swin-B's random weights takes seconds, and the checkpoint replaces them."""
    for name in ("torch.nn.init.kaiming_uniform_", "timm.layers.weight_init._trunc_normal_"):
        monkeypatch.setattr(name, lambda tensor, *_, **__: tensor)


@pytest.mark.usefixtures("skip_initialization")
@torch.no_grad()
def test_pgnet_outputs_and_losses_match_authors_in_float64(authors_checkpoint):
    model, outputs = load_model(authors_checkpoint).double(), {}
    model.view_size, decoder = SIZE, model.context_head
    modules = {
        "logits": decoder.to_logits,
        "detail_logits": decoder.detail_head,
        "context_logits": decoder.context_head,
        "attention_logits": decoder.grafting.matrix_convs,
    }
    for name, module in modules.items():
        module.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
    losses = model.loss({"view": torch.from_numpy(IMAGES)}, {"view_mask": torch.from_numpy(MASKS)})
    outputs["logits"] = torch.nn.functional.interpolate(outputs["logits"], SIZE, mode="bilinear")[
        ..., ::3, ::3
    ]
    outputs["attention_logits"] = outputs["attention_logits"][..., ::37, ::37]
    for name in modules:
        np.testing.assert_allclose(outputs[name], VECTORS[name], rtol=0, atol=1e-5, err_msg=name)
    weights = {"loss_mask": 1, "loss_detail_side": 1 / 8, "loss_context_side": 1 / 8, "loss_attention": 1}
    expected = {name: weight * VECTORS[name].item() for name, weight in weights.items()}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, abs=1e-5)


@pytest.mark.usefixtures("skip_initialization")
def test_test_command_with_authors_checkpoint_gives_their_mask(authors_checkpoint, tmp_path):
    image = IMAGES[0].transpose(1, 2, 0).repeat(3, 0).repeat(2, 1)[:250, :170]
    save_image(tmp_path / "UHRSD_TE/image/0.png", image)
    save_image(tmp_path / "UHRSD_TE/mask/0.png", np.pad(MASKS[0, 0], ((0, 154), (0, 74))))
    flags = [
        "--data",
        tmp_path,
        "--work-dir",
        tmp_path / "run",
        "--out",
        tmp_path / "masks",
        "--precision",
        "float32",
    ]
    options = ["--cfg-options", f"model.view_size={SIZE}", "test_dataloader.num_workers=0"]
    assert run_cli("test", "pgnet_uhrsd", authors_checkpoint, *flags, *options) == 0
    mask = np.asarray(Image.open(next((tmp_path / "masks").rglob("0.png"))), int)
    assert np.abs(mask[::3, ::3] - VECTORS["predicted_mask"]).max() <= 1


def test_pgnet_config_trains_every_parameter(tmp_path):
    write_samples(tmp_path / "UHRSD_TR/image", tmp_path / "UHRSD_TR/mask", 2)
    options = ["model.pretrained=False", "model.view_size=64", "model.train_cfg.view_sizes=[64]"]
    options += ["train_cfg.max_epochs=1", "train_dataloader.batch_size=1", "train_dataloader.num_workers=0"]
    options += ["val_dataloader.num_workers=0", "default_hooks.checkpoint.save_best=None"]
    assert (
        run_cli("train", "pgnet_uhrsd", "--data", tmp_path, "--work-dir", tmp_path, "--cfg-options", *options)
        == 0
    )
    checkpoint = torch.load(tmp_path / "epoch_1.pth", mmap=True)
    groups = checkpoint["optimizer"]["param_groups"]
    assert len(checkpoint["optimizer"]["state"]) == sum(len(group["params"]) for group in groups) > 400
    assert sorted({group["initial_lr"] for group in groups}) == pytest.approx([0.003, 0.03])
    assert checkpoint["state_dict"]["context.cnn.network.bn1.num_batches_tracked"] == 1
