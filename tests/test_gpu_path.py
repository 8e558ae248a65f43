"""The code that runs on a GPU, against the CPU's. Without a GPU, it is forced to run on the CPU."""

import copy
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import default_collate, pseudo_collate
from torch.utils.checkpoint import checkpoint

from tests.helpers import build_tiny_segmentor, make_scene, randomize_norms
from tests.test_segmentor import amplify_correction
from wigseg.accelerate import devices, folded
from wigseg.datasets.transforms import PackCrops, SplitPhoto
from wigseg.geometry.tiles import find_uncertain_tiles
from wigseg.models import Grafting, GraftingSegmentor, Refiner
from wigseg.models.backbones.feature_cache import FeatureCache
from wigseg.models.losses.definitions import attention_guided_loss
from wigseg.models.refinement import batching, refiner
from wigseg.models.refinement.crop_plans import plan_box, plan_tiles
from wigseg.models.refinement.tiling import refine_foreground_box, refine_tiles
from wigseg.models.segmentor import stack_samples
from wigseg.ops import graph, graph_cpu
from wigseg.ops.mode import plain_path
from wigseg.ops.sampling import resize_images, sample_boxes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def force_gpu_path():
    with patch.object(devices, "HOST_DEVICE_TYPES", set()), patch.object(batching, "MIN_BATCH_PIXELS", 2**12):
        yield


def run_plan(plan, refine):
    return plan.paste_crops(refine(plan.crops, plan.priors, plan.boxes[None])).cpu()


def add_box_position(crops, priors, boxes):
    """Differs between overlapping crops, so the order of blending matters."""
    return priors / 2 + crops[:, :1] + 5 * boxes[0].sum(1)[:, None, None, None]


@given(st.integers(0, 999), st.integers(1, 90), st.integers(1, 90), st.integers(4, 24), st.integers(0, 12))
def test_plan_tiles_matches_sequential_blending(seed, height, width, tile, halo):
    torch.manual_seed(seed)
    image, logits = torch.rand(1, 3, height, width), torch.where(torch.rand(1, 1, 12, 12) < 0.05, 8.0, -8.0)
    origins = find_uncertain_tiles(logits[0, 0].numpy(), (height, width), tile, 4) or [(0, 0)]
    expected = refine_tiles(image, logits, add_box_position, origins, tile, halo)
    plan = plan_tiles(image.to(DEVICE), logits.to(DEVICE), origins, tile, halo)
    torch.testing.assert_close(run_plan(plan, add_box_position), expected, rtol=0, atol=1e-3)


def test_plan_tiles_operator_count_does_not_grow_with_tiles():
    image, logits, counts = torch.rand(1, 3, 64, 1600), torch.rand(1, 1, 8, 8), []
    for tile_count in (3, 100):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run_plan(
                plan_tiles(image, logits, [(16, 16 * i) for i in range(tile_count)], 16, 4), add_box_position
            )
        counts.append(sum(event.cpu_parent is None for event in profile.events()))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("region", [np.s_[12:16, 20:25], np.s_[25:, 36:], np.s_[:2, :2], np.s_[:], np.s_[:0]])
def test_plan_box_matches_foreground_box_with_fixed_shape(region):
    logits, image = torch.full((1, 1, 30, 40), -8.0), torch.rand(1, 3, 300, 400)
    logits[0, 0][region] = 8

    def refine(crops, priors, boxes):
        return crops[:, :1] + priors / 2 + sample_boxes(logits.to(priors), boxes, crops.shape[2:])

    plan, expected = (
        plan_box(image.to(DEVICE), logits.to(DEVICE), 4),
        refine_foreground_box(image, logits, refine, 4),
    )
    assert plan.crops.shape == (1, 3, 384, 512)
    torch.testing.assert_close(run_plan(plan, refine), expected, rtol=0, atol=2e-3)


def test_round_up_batch_size_has_few_values_and_bounded_padding():
    sizes = {count: batching.round_up_batch_size(count) for count in range(1, 1025)}
    assert len(set(sizes.values())) == 20 and all(
        count <= size < 1.5 * count for count, size in sizes.items()
    )


def build_disc_model(**settings):
    """Its coarse mask is the image's brightness, and its features and corrections are random."""
    model = amplify_correction(
        build_tiny_segmentor(test_cfg={"second_look": True, "tile": 16, "halo": 8} | settings)
    )
    inputs = []
    model.context.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][:, :1]))
    model.context_head.register_forward_hook(
        lambda _, __, output: output._replace(logits=resize_images(inputs.pop().double(), (32, 32)) / 8 - 16)
    )
    return model


def draw_disc_images():
    images = []
    for shape, radius in [
        ((256, 256), 20),
        ((200, 300), 0),
        ((230, 170), 35),
        ((40, 900), 15),
        ((20, 30), 6),
    ]:
        y, x = np.indices(shape)
        disc = np.hypot(y - shape[0] / 2, x - shape[1] / 3) < radius
        images.append(torch.from_numpy(np.dstack([255 * disc.astype(np.uint8)] * 3)).to(DEVICE))
    return images


@pytest.mark.parametrize("settings", [{}, {"passes": (64,), "flip": True}, {"coarse_only": True}])
def test_predict_batch_shares_batches_and_matches_single_images(settings, monkeypatch):
    monkeypatch.setattr(batching, "GPU_BATCH_PIXELS", 2**15)  # A batch then ends within an image's tiles.
    model, images, calls = build_disc_model(**settings).to(DEVICE), draw_disc_images(), []
    model.context.register_forward_hook(lambda *_: calls.append(1))
    with force_gpu_path():
        masks = Refiner(model).predict_batch(images)
        assert len(calls) == (4 if "flip" in settings else 2)
        for image, mask in zip(images, masks, strict=True):
            torch.testing.assert_close(mask, Refiner(model)(image), rtol=0, atol=1)


def test_predict_batch_tiles_of_several_images_match_cpu_path():
    model, images, batch_sizes = build_disc_model(), draw_disc_images()[:3], []
    expected = [Refiner(model)(image.cpu()) for image in images]
    model.to(DEVICE).detail.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    with force_gpu_path():
        masks = Refiner(model).predict_batch(images)
    assert len(batch_sizes) == 1 and batch_sizes[0] == batching.round_up_batch_size(batch_sizes[0])
    for mask, expected_mask in zip(masks, expected, strict=True):
        # CUDA resizes uint8 with other rounding, so the context differs slightly.
        assert (mask.cpu().float() - expected_mask).abs().mean() < (0.001 if mask.is_cpu else 0.5)


def test_predict_batch_with_overridden_decode_does_not_mix_images():
    class CustomSegmentor(GraftingSegmentor):
        def decode(self, context, *arguments):
            contexts.append(type(context).__name__)
            return super().decode(context, *arguments)

    model, contexts = build_disc_model().to(DEVICE), []
    model.__class__ = CustomSegmentor
    with force_gpu_path():
        Refiner(model).predict_batch(draw_disc_images()[:3])
    assert contexts == ["Context"] * 2


def test_refiner_copies_two_small_arrays_to_host():
    model, image = build_disc_model(passes=(128,)).to(DEVICE), draw_disc_images()[0]
    with (
        force_gpu_path(),
        patch.object(refiner, "copy_to_host", wraps=devices.copy_to_host) as copy_to_host,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        Refiner(model)(image)
    assert [(call.args[0].dtype, call.args[0].shape) for call in copy_to_host.call_args_list] == [
        (torch.bool, (32, 32)),
        (torch.bool, (2, 16, 128)),
    ]
    operators = Counter(event.name for event in profile.events() if event.cpu_parent is None)
    assert not operators["aten::item"] + operators["aten::is_nonzero"] + operators["aten::nonzero"]


def get_mixing_layer(model):
    return model.decoder.after[0].mix


WEIGHT_CHANGES = {
    "weight through data": lambda layer: layer.conv.weight.data.mul_(-3),
    "statistics": lambda layer: layer.norm.running_mean.data.sub_(2),
    "new parameter": lambda layer: setattr(layer.norm, "bias", torch.nn.Parameter(layer.norm.bias + 2)),
    "epsilon": lambda layer: setattr(layer.norm, "eps", 10.0),
    "activation": lambda layer: setattr(layer, "activation", "none"),
}


@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_refiner_folds_once_until_layer_changes(change):
    model = amplify_correction(build_tiny_segmentor()).to(DEVICE)
    predict, image = Refiner(model, dense=True), torch.from_numpy(make_scene((40, 48))[0]).to(DEVICE)
    before = predict(image)
    with patch.object(folded, "FoldedConv") as fold:
        assert torch.equal(predict(image), before) and not fold.called
    WEIGHT_CHANGES[change](get_mixing_layer(model))
    after = predict(image)
    with plain_path():
        torch.testing.assert_close(after, predict(image), rtol=0, atol=1)
    assert not torch.equal(after, before)


def test_refiner_with_folded_layers_can_be_copied():
    predict = Refiner(build_tiny_segmentor().eval(), precision="float32")
    image = torch.from_numpy(make_scene((40, 48))[0])
    assert torch.equal(predict(image), copy.deepcopy(predict)(image))


@pytest.mark.parametrize("collate", [default_collate, pseudo_collate])
def test_pack_crops_sends_only_present_planes_in_float16(collate):
    image, mask = make_scene()
    samples = [SplitPhoto(32, crops=3, crop_size=16)({"img": image, "mask": mask}) for _ in range(2)]
    priors, limits = torch.full((2, 3, 1, 16, 16), torch.nan), torch.full((2, 3, 2, 16, 16), torch.inf)
    limits[:, :, 0] *= -1
    for sample_index, crop_index in [(0, 2), (1, 0), (1, 2)]:
        samples[sample_index]["crops"][crop_index].prior = (
            priors[sample_index, crop_index, 0].normal_().numpy()
        )
    samples[1]["crops"][1].logit_bounds = limits[1, 1].normal_().numpy()
    inputs = (
        build_tiny_segmentor()
        .to(DEVICE)
        .data_preprocessor(collate([PackCrops()(x) for x in samples]))["inputs"]
    )
    assert sum(x.planes.nbytes for x in [*inputs["priors"], *inputs["limits"]]) == 5 * 2 * 16**2
    batch = stack_samples(inputs)
    for actual, expected in ((batch["priors"], priors), (batch["limits"], limits)):
        torch.testing.assert_close(actual, expected.to(DEVICE), rtol=1e-3, atol=1e-6, equal_nan=True)


def test_feature_cache_on_gpu_encodes_batch_and_writes_nothing(tmp_path):
    images = torch.rand(2, 3, 4, 4, device=DEVICE)
    with force_gpu_path():
        (features,) = FeatureCache(tmp_path).get_features(images, lambda x: [x.flip(0)], torch.float32)
    assert torch.equal(features, images.flip(0)) and not any(tmp_path.iterdir())


@pytest.mark.parametrize(("mixed_count", "is_training"), [(0, True), (2, True), (3, False), (4, True)])
def test_attention_loss_with_fixed_window_count_matches_selected_windows(mixed_count, is_training):
    grafting = randomize_norms(Grafting(8, heads=2, window_size=4)).double().train(is_training)
    tensors = [torch.randn(4, channels, 4, 4).double() for channels in (8, 8, 1, 1)]
    masks, valid = torch.zeros(4, 1, 4, 4).double(), torch.ones(4, 1, 4, 4).double()
    masks[4 - mixed_count :, :, :2] = 1
    valid[0] = mixed_count == 4

    def compute_loss_and_gradient(device):
        detail, context, *logits = (x.to(device) for x in tensors)
        loss = attention_guided_loss(
            grafting.to(device), (detail, context), logits, masks.to(device), valid.to(device)
        )
        return loss.float().cpu(), torch.autograd.grad(loss, grafting.key.weight)[0].cpu()

    expected = compute_loss_and_gradient("cpu")
    with force_gpu_path(), patch.object(torch.Tensor, "nonzero", None):
        torch.testing.assert_close(compute_loss_and_gradient(DEVICE), expected, rtol=1e-5, atol=1e-6)


def load_kernel(**functions):
    kernel = SimpleNamespace(**{"forward": graph_cpu.forward, "backward": graph_cpu.backward} | functions)
    with patch.object(graph, "import_module", lambda _: kernel):
        return graph.load_verified_kernel.__wrapped__(
            "kernel", torch.device("cpu"), torch.float32, 8, True, 8, 9
        )


def test_load_verified_kernel_accepts_correct_kernel_in_any_autograd_mode():
    state, kernels = torch.get_rng_state(), []
    with torch.inference_mode():
        assert load_kernel()

    def compute_square(x):
        kernels[:] = kernels or [load_kernel()]
        return x * x

    checkpoint(compute_square, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert kernels[0] and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        ({"forward": lambda x, *arguments: graph_cpu.forward(x.flip(1), *arguments)}, "values differ"),
        ({"backward": lambda *arguments: 2 * graph_cpu.backward(*arguments)}, "values differ"),
        ({"forward": None}, "TypeError"),
    ],
)
def test_load_verified_kernel_rejects_faulty_kernel_with_warning(functions, cause):
    with pytest.warns(UserWarning, match=cause):
        assert load_kernel(**functions) is None


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels", [32, 96])
def test_triton_kernel_is_default_on_gpu(dtype, channels):
    features = torch.ones(1, 8, 8, channels, dtype=dtype, device=DEVICE, requires_grad=True)
    assert "FusedMaxRelative" in graph.compute_max_relative(features, graph.WindowGrid(8), 9).grad_fn.name()
