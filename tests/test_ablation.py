from functools import cache

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmseg.registry import MODELS
from scipy.stats import bootstrap

from benchmarks import ablation
from tests.helpers import (
    ROOT,
    build_tiny_segmentor,
    make_scene,
    make_tiny_config,
    randomize_norms,
    run_cli,
    save_image,
)
from wigseg.accelerate import bands
from wigseg.config_files import find_config
from wigseg.engine.config.inheritance import read_config
from wigseg.errors import WigsegError
from wigseg.models import Context, GraftingSegmentor, WideGrafting, WiGNet
from wigseg.models.heads.wide_grafting import sample_context
from wigseg.models.prior_propagation import PriorPropagation
from wigseg.models.segmentor import stack_samples
from wigseg.ops.mode import plain_path

FULL_BOX = torch.tensor([[[0.0, 0, 1, 1]]])
TINY_DETAIL = make_tiny_config()["detail"]
DESIGNS = {
    "propagation": {"detail": TINY_DETAIL | {"propagation": {"window_size": 4, "k": 3}}},
    "dilations": {"detail": {"backbone": TINY_DETAIL["backbone"] | {"dilations": (3, 2)}}},
    "wide": {"grafting": {"type": "WideGrafting", "window_size": 4, "dilation": 2}},
}


@cache
def read_row_model(name):
    """Merge a row over its cached base, since mmengine would parse every base file again."""
    if name == "ablation_full":
        return read_config(find_config(name)).model
    variables = {}
    exec(find_config(name).read_text(), {}, variables)
    assert variables.keys() == {"_base_", "model"}
    return Config._merge_a_into_b(variables["model"], read_row_model(variables["_base_"].removesuffix(".py")))


@pytest.fixture(scope="module")
def ablation_runs(dataset_root, tmp_path_factory):
    """A directory with two rows of one seed, and the batches that each row trained on."""
    root, batches = tmp_path_factory.mktemp("ablation"), {}
    save_image(root / "data/textures/wall.jpg", make_scene()[0])
    options = ["train_cfg.max_epochs=1", "model.view_size=64", "crop_size=32", "crops_per_photo=2"]
    options += ["train_dataloader.batch_size=4", "optim_wrapper.optimizer.type=AdamW"]
    options += [f"{name}_dataloader.dataset.sets=train" for name in ("train", "val")]
    compute_loss = GraftingSegmentor.loss

    def record_batch(model, inputs, data_samples):
        batches.setdefault(row, []).append(stack_samples(inputs | data_samples))
        return compute_loss(model, inputs, data_samples)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr(GraftingSegmentor, "loss", record_batch)
        for row in ("cnn", "wide_grafting"):
            flags = ["--data", dataset_root, "--work-dir", f"runs/{row}/0", "--cfg-options", *options]
            assert run_cli("train", f"ablation_{row}", *flags) == 0
    return root / "runs", batches


def test_ablation_rows_of_one_seed_get_identical_batches(ablation_runs):
    first, second = ablation_runs[1].values()
    assert len(first) == 2
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def test_ablation_rows_differ_only_in_model():
    assert all(read_row_model(path.stem) for path in ROOT.glob("configs/ablations/*.py"))


@pytest.mark.parametrize("row", ["no_graph", "no_prior_full", "prior_propagation", "dilated_windows"])
def test_ablation_row_trains_every_weight(row, ablation_runs):
    tiny_context = {key: make_tiny_config()[key] for key in ("context", "context_head")}
    model, batch = (
        MODELS.build(read_row_model(f"ablation_{row}").to_dict() | tiny_context),
        ablation_runs[1]["cnn"][0],
    )
    sum(model.loss(batch, {}).values()).backward()
    assert all(x.grad is not None and x.grad.isfinite().all() for x in model.parameters() if x.requires_grad)


def test_ablation_benchmark_prints_every_row(ablation_runs, dataset_root, capsys):
    ablation.main([str(ablation_runs[0]), f"--data={dataset_root}", "--sets=test", "--baselines=cnn"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.strip().splitlines()[-3:]]
    assert [row[0] for row in rows] == ["| coarse mask", "| cnn", r"| wide\_grafting"]
    difference = float(rows[2][-1].strip("*").split()[0])
    assert difference == pytest.approx(float(rows[2][2]) - float(rows[1][2]), abs=2e-4)


def test_find_checkpoints_rejects_unpaired_seeds(tmp_path):
    for run in ("full/0", "full/1", "cnn/0"):
        (tmp_path / run).mkdir(parents=True)
        (tmp_path / run / "best.pth").touch()
    with pytest.raises(SystemExit, match="same seeds"):
        ablation.find_checkpoints(tmp_path)


def test_paired_interval_matches_scipy():
    rng = np.random.default_rng(1)
    differences = [rng.exponential(scale, count) for scale, count in ((1, 36), (3, 14), (0.5, 70))]
    low, high = bootstrap(
        differences,
        lambda *datasets, axis: np.mean([x.mean(axis) for x in datasets], axis=0),
        n_resamples=20_000,
        method="percentile",
        rng=2,
    ).confidence_interval
    assert ablation.compute_paired_interval(differences) == pytest.approx((low, high), abs=(high - low) / 50)


def test_prior_propagation_matches_brute_force():
    nodes, module = torch.rand(1, 4, 5, 6, dtype=torch.float64), PriorPropagation([8], [4], 1, 4, k=3)
    actual = module.aggregate_priors(nodes, module.grid)[0]
    for y, x in np.ndindex(5, 6):
        window = nodes[0, :, y // 4 * 4 :, x // 4 * 4 :][:, :4, :4].flatten(1)
        nearest = (window[:3] - nodes[0, :3, y, x, None]).norm(dim=0).argsort()[:3].tolist()
        priors = window[3, (nearest + nearest[:1])[:3]]
        torch.testing.assert_close(actual[:, y, x], torch.stack([priors.mean(), priors.min(), priors.max()]))


def test_dilated_block_equals_undilated_block_on_each_subgrid():
    network = randomize_norms(WiGNet({"channels": [8], "blocks": [2]}, dilations=[2])).double().eval()
    block, x = network.stages[0]["block0"], torch.randn(2, 8, 20, 18, dtype=torch.float64)
    actual, block.dilation = block(x), 1
    for row, column in np.ndindex(2, 2):
        torch.testing.assert_close(actual[:, :, row::2, column::2], block(x[:, :, row::2, column::2]))


def test_wide_grafting_crop_reads_same_context_as_full_image():
    grafting = WideGrafting(8, heads=2, window_size=4, dilation=4).double().eval()
    grafting.convs = torch.nn.Identity()  # Their padding differs at a crop's border.
    features, detail = torch.randn(1, 8, 9, 9).double(), torch.randn(1, 8, 11, 14).double()

    def graft(detail, box, size):
        geometry = grafting.compute_key_geometry(size, 8)
        return grafting(detail, sample_context(features, torch.tensor([[box]]).double(), size, *geometry))

    crop = graft(detail[:, :, 4:8, 8:12], [64 / 110, 32 / 85, 96 / 110, 64 / 85], (32, 32))
    expected = graft(detail, [0, 0, 1, 1], (85, 110))[:, :, 4:8, 8:12]
    torch.testing.assert_close(crop, expected, rtol=0, atol=1e-5)


def test_wide_grafting_keys_are_centered_on_window():
    columns = (torch.arange(512.0) + 0.5).expand(1, 1, 512, 512)
    geometry = WideGrafting(8, window_size=4, dilation=4).compute_key_geometry((32, 32), 8)
    keys = sample_context(columns, torch.tensor([[[240, 240, 272, 272]]]) / 512, (32, 32), *geometry)
    torch.testing.assert_close(keys[0, 0], torch.tensor([208.0, 240, 272, 304]).expand(4, 4))


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("size", [(1, 1), (141, 50)])
def test_design_in_row_chunks_matches_reference_path(design, size, monkeypatch):
    monkeypatch.setattr(bands, "CPU_CHUNK_ELEMENTS", 256)
    model = randomize_norms(build_tiny_segmentor(**DESIGNS[design])).double().eval()
    images = torch.rand(2, 3, *size, dtype=torch.float64) * 255
    with torch.no_grad():
        actual = model.encode_decode(images)
        with plain_path():
            torch.testing.assert_close(actual, model.encode_decode(images))


def test_model_without_prior_ignores_prior_and_reads_context_features():
    model, crops = build_tiny_segmentor(use_prior=False).eval(), torch.rand(1, 3, 32, 32) * 255
    context, prior = model.extract_feat(crops), torch.randn(1, 1, 32, 32)
    logits = model.refine_crops(context, crops, prior, FULL_BOX)
    torch.testing.assert_close(model.refine_crops(context, crops, -prior, FULL_BOX), logits)
    other_context = Context(context.features * 100, context.logits)
    assert not torch.allclose(model.refine_crops(other_context, crops, prior, FULL_BOX), logits, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"grafting": {"type": "WideGrafting", "dilation": 3}}, "must divide"),
        ({"detail": TINY_DETAIL | {"propagation": {"k": 300}}}, "propagation.k"),
        ({"detail": TINY_DETAIL | {"propagation": {"stage_count": 3}}}, "stage_count"),
        ({"detail": {"backbone": TINY_DETAIL["backbone"] | {"dilations": (2,)}}}, "dilations"),
    ],
)
def test_invalid_design_option_raises(overrides, message):
    with pytest.raises(WigsegError, match=message):
        build_tiny_segmentor(**overrides)
