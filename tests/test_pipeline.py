"""Streams of images: the pipeline, `predict_batch`, tensors, and the server's batches."""

import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import make_scene, run_short_job, save_image
from tests.test_gpu_path import DEVICE, force_gpu_path
from wigseg import Predictor, WigsegError
from wigseg.io.images import read_image
from wigseg.io.masks import read_prediction
from wigseg.io.tensors import tensor_to_rgb
from wigseg.jobs.batch import Batch
from wigseg.jobs.output_paths import plan_outputs
from wigseg.models import Refiner
from wigseg.rendering.options import RenderOptions
from wigseg.runtime.pipeline import run_pipeline
from wigseg.serve.request_batcher import RequestBatcher

SCHEDULES = [
    SimpleNamespace(batch_size=batch_size, can_overlap=can_overlap)
    for batch_size, can_overlap in [(1, False), (1, True), (3, True)]
]


def raise_for(value, invalid_value):
    if value == invalid_value:
        raise KeyError(value)
    return value


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_run_pipeline_keeps_order_and_isolates_errors_of_each_stage(schedule):
    futures = run_pipeline(
        (raise_for(x, 10) for x in itertools.count()),
        lambda x: raise_for(x, 1),
        lambda batch: [10 * raise_for(x, 4) for x in batch],
        lambda x, prediction: raise_for(x, 7) + prediction,
        schedule,
    )
    results = [x.exception().args if x.exception() else x.result() for x in itertools.islice(futures, 10)]
    assert results == [0, (1,), 22, 33, (4,), 55, 66, (7,), 88, 99]
    with pytest.raises(KeyError, match="10"):
        next(futures)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_run_pipeline_endless_input_has_bounded_memory_and_stops_its_threads(schedule):
    references, threads = [], set(threading.enumerate())

    def read_array(_):
        references.append(weakref.ref(array := np.zeros(1)))
        return array

    futures = run_pipeline(itertools.count(), read_array, list, lambda *_: None, schedule)
    for _ in itertools.islice(futures, 60):
        assert sum(reference() is not None for reference in references) <= 3 * max(schedule.batch_size, 2)
    futures.close()
    assert set(threading.enumerate()) <= threads


def test_run_pipeline_runs_three_stages_concurrently():
    barrier = threading.Barrier(3, timeout=10)

    def wait_at(index):
        return lambda x, *_: (barrier.wait(), x)[1] if x in (index, [index]) else x

    futures = run_pipeline(range(6), wait_at(4), wait_at(2), wait_at(0), SCHEDULES[1])
    assert [future.result() for future in futures] == list(range(6))


@pytest.fixture
def predictor(first_release):
    return Predictor("weights.safetensors", precision="float32", passes=())


def make_images(count=3):
    return [make_scene((48 + 8 * seed, 64), seed)[0] for seed in range(count)]


def assert_masks_close(masks, expected_masks):
    for mask, expected in zip(masks, expected_masks, strict=True):
        assert type(mask) is type(expected) and mask.shape == expected.shape
        assert abs(mask * 1.0 - expected).max() <= (0 if DEVICE.type == "cpu" else 2)


def test_predict_batch_of_any_source_matches_single_calls(predictor, tmp_path):
    (image, other, _), path = make_images(), tmp_path / "image.png"
    transparent = np.dstack([other, np.tri(*other.shape[:2], dtype=np.uint8) * 255])
    sources = [
        save_image(path, image),
        path.read_bytes(),
        transparent,
        Image.fromarray(other),
        torch.tensor(image),
    ]
    expected = [predictor(source, flip=True) for source in sources]
    assert_masks_close(predictor.predict_batch(iter(sources), flip=True), expected)
    assert list(predictor.predict_batch([])) == []


def test_predict_batch_iterable_may_reuse_and_close_its_sources(predictor, tmp_path):
    images = [image[:48] for image in make_images()]

    def iterate_sources():
        buffer = np.empty_like(images[0])
        for image in images:
            buffer[:] = image
            yield buffer
        with save_image(tmp_path / "image.png", images[0]).open("rb") as file:
            yield file

    assert_masks_close(predictor.predict_batch(iterate_sources()), map(predictor, [*images, images[0]]))


def test_predict_batch_invalid_image_raises_or_is_returned_at_its_index(predictor):
    sources = [make_images(1)[0], "absent.jpg", BytesIO(b"text"), make_images(1)[0]]
    results = list(predictor.predict_batch(sources, return_exceptions=True))
    assert list(map(type, results)) == [np.ndarray, WigsegError, WigsegError, np.ndarray]
    masks = predictor.predict_batch(sources)
    next(masks)
    with pytest.raises(WigsegError, match="absent"):
        next(masks)


def test_predict_batch_invalid_argument_raises_before_iteration(predictor):
    for images in ("image.jpg", np.zeros((9, 9, 3)), torch.zeros(3, 9, 9), np.zeros((9, 9))):
        with pytest.raises(WigsegError, match="iterable of images"):
            predictor.predict_batch(images)
    with pytest.raises(WigsegError, match="dence"):
        predictor.predict_batch([], dence=True)


def test_cutout_batch_matches_cutout(predictor):
    images, options = make_images(2), {"background": "white", "size": 40}
    files = predictor.cutout_batch(map(torch.tensor, images), file_type="png", **options)
    for image, cutout, content in zip(images, predictor.cutout_batch(images, **options), files, strict=True):
        assert np.array_equal(cutout, read_image(content).rgb)
        assert np.abs(np.array(cutout, float) - predictor.cutout(image, **options)).mean() < 0.1


def test_predictor_tensor_gives_tensor_on_its_device(predictor):
    image = make_images(1)[0]
    for array in (image, image / np.float32(255), image[..., :1], np.dstack([image, image[..., 0]])):
        expected, tensor = torch.from_numpy(predictor(array)), torch.tensor(array, device=DEVICE)
        for mask in (
            predictor(tensor),
            predictor(tensor.permute(2, 0, 1)),
            *predictor.predict_batch(tensor[None]),
        ):
            assert mask.device == tensor.device and torch.equal(mask.cpu(), expected)
    refined = predictor(torch.tensor(image), mask=expected[None])
    assert np.array_equal(refined, predictor(image, mask=expected.numpy()))
    for invalid, message in [
        (torch.zeros(1, 3, 9, 9), "predict_batch"),
        (torch.full((3, 9, 9), 2.0), "0 to 1"),
    ]:
        with pytest.raises(WigsegError, match=message):
            predictor(invalid)


def test_tensor_to_rgb_matches_read_image():
    values = torch.rand(200, 200, 3)
    assert np.array_equal(tensor_to_rgb(values.to(DEVICE)).cpu(), read_image(values.numpy()).rgb)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, predict_masks = [], Refiner._predict_masks
    monkeypatch.setattr(
        Refiner, "_predict_masks", lambda self, x: sizes.append(len(x)) or predict_masks(self, x)
    )
    return sizes


def test_batch_job_on_gpu_shares_batches_and_reports_in_order(predictor, batch_sizes, tmp_path):
    images = make_images(6)
    for index, image in enumerate(images):
        save_image(tmp_path / f"in/{index}.png", image)
    (tmp_path / "in/3.png").write_text("corrupt")
    jobs = plan_outputs([tmp_path / "in"], tmp_path / "out").jobs
    with force_gpu_path():
        results = list(Batch(predictor, RenderOptions("mask")).run(jobs))
        assert max(batch_sizes) > 1 and sum(batch_sizes) == 5
        assert np.abs(read_prediction(jobs[4].target) - predictor(images[4]).astype(int)).max() <= 2
    assert [result.status for result in results] == ["written"] * 3 + ["failed"] + ["written"] * 2


def test_test_command_on_gpu_shares_batches(first_release, batch_sizes):
    with force_gpu_path():
        options = ["test_dataloader.batch_size=2", "test_dataloader.dataset.split=all"]
        assert run_short_job("test", "weights.safetensors", options=options) == 0
    assert max(batch_sizes) == 2


def test_request_batcher_combines_waiting_requests_by_model():
    batches, is_released = [], threading.Event()

    def get_predictor(name):
        def predict_batch(images):
            batches.append((name, images))
            return (-raise_for(image, 2) for image in images)

        return SimpleNamespace(predict_batch=predict_batch)

    with ThreadPoolExecutor(1) as model_executor, ThreadPoolExecutor(4) as job_executor:
        batcher, futures = RequestBatcher(SimpleNamespace(get_predictor=get_predictor), model_executor), []
        model_executor.submit(is_released.wait, 10)
        for image, name in enumerate([None, None, None, "lite"], 1):
            futures.append(job_executor.submit(batcher.predict_mask, name, image))
            while len(batcher._pending) < image:
                is_released.wait(0.001)
        is_released.set()
    assert batches == [(None, [1, 2, 3]), (None, [3]), ("lite", [4])]
    assert [type(x.exception()) if x.exception() else x.result() for x in futures] == [-1, KeyError, -3, -4]
