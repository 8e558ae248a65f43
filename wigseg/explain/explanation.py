"""Builds the figures that a model's modules support, for one image."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from wigseg.errors import WigsegError
from wigseg.explain.drawing import draw_attention_figure, draw_graph_figure, draw_passes_figure
from wigseg.explain.point_selection import select_boundary_points
from wigseg.explain.probe import Pixel, get_grafting, probe_pass
from wigseg.explain.trace import InferenceRecorder, PassInputs
from wigseg.io.images import ImageSource, read_image, to_model_input, zero_transparent_pixels
from wigseg.predictor import Predictor
from wigseg.selection.prompt import Point, Prompt

DEFAULT_WINDOW_SIZE = 128  # In pixels; used for point selection if grafting has no windows.


class Explanation(NamedTuple):
    figures: dict[str, Figure]  # By name: 'passes', and optionally 'graph' and 'attention'.
    points: Sequence[Point]
    notes: list[str]  # Warnings that name each omitted figure and the reason.


def explain(
    predictor: Predictor,
    image: ImageSource,
    points: ArrayLike | None = None,
    pass_number: int = 1,
    truth: np.ndarray | None = None,
) -> Explanation:
    """Visualize the inference on `image`. No other thread may use the predictor's model during the call.

    Args:
        points: (x, y) in pixels after EXIF rotation; by default up to three on the object's boundary.
        pass_number: The pass whose graph and attention are drawn, starting at 1.
        truth: The ground-truth mask as uint8 (H, W), drawn beside the attention instead of the prediction.
    """
    decoded, prompt = read_image(image), Prompt(points=points)
    rgb, shape = to_model_input(decoded), decoded.rgb.shape[:2]
    prompt.validate_bounds(shape)
    if truth is not None and (truth.shape != shape or truth.dtype != np.uint8):
        raise WigsegError(f"truth must be a uint8 mask of shape {shape}, not {truth.dtype} {truth.shape}")
    recorder = InferenceRecorder(predictor.model, **asdict(predictor.refiner.settings))
    mask = zero_transparent_pixels(
        recorder(torch.tensor(rgb, device=predictor.device)).cpu().numpy(), decoded.alpha
    )
    if not 1 <= pass_number <= max(len(recorder.passes), 1):
        raise WigsegError(
            f"pass_number={pass_number} is out of range: the model ran {len(recorder.passes)} passes"
        )
    pass_inputs = recorder.passes[pass_number - 1] if recorder.passes else None
    selected_points = prompt.points or select_boundary_points(
        mask, _compute_window_size(recorder, pass_inputs, shape)
    )
    snapshots = [
        snapshot._replace(mask=zero_transparent_pixels(snapshot.mask, decoded.alpha))
        for snapshot in recorder.snapshots
    ]
    explanation = Explanation(
        {"passes": draw_passes_figure(rgb, selected_points, snapshots)}, selected_points, []
    )
    if predictor.refiner.settings.flip:
        explanation.notes.append("The inference on the flipped image is omitted.")
    if tuple(predictor.refiner.settings.scales) != (1,):
        explanation.notes.append("Only the inference at scale 1 is shown.")
    if pass_inputs is None:
        explanation.notes.append("The graph and the attention are omitted: no detail branch ran.")
    else:
        reference = (mask, "Predicted mask") if truth is None else (truth, "Ground truth")
        _add_detail_figures(explanation, recorder, pass_inputs, rgb, *reference)
    return explanation


def _compute_window_size(
    recorder: InferenceRecorder, pass_inputs: PassInputs | None, shape: Sequence[int]
) -> int:
    """Return the size of a grafting window, in pixels of the input image."""
    grafting = get_grafting(recorder.model)
    window_size = (
        grafting.window_size * recorder.model.decoder.stride
        if grafting and grafting.window_size
        else DEFAULT_WINDOW_SIZE
    )
    return -(-window_size * shape[1] // pass_inputs.images.shape[3]) if pass_inputs else window_size


def _to_pass_pixel(point: Point, shape: Sequence[int], pass_shape: Sequence[int]) -> Pixel:
    x, y = (int(point[axis] * pass_shape[1 - axis] / shape[1 - axis]) for axis in (0, 1))
    return x, y


def _add_detail_figures(
    explanation: Explanation,
    recorder: InferenceRecorder,
    pass_inputs: PassInputs,
    rgb: np.ndarray,
    mask: np.ndarray,
    mask_name: str,
) -> None:
    figures, points, notes = explanation
    pass_image = pass_inputs.images[0].permute(1, 2, 0).cpu().numpy()
    results = probe_pass(
        recorder, pass_inputs, [_to_pass_pixel(point, rgb.shape, pass_image.shape) for point in points]
    )
    if results[0].neighborhoods:
        figures["graph"] = draw_graph_figure(
            rgb, points, pass_image, [result.neighborhoods for result in results]
        )
    else:
        notes.append("The graph is omitted: the detail branch is not a WiGNet.")
    if attentions := [result.attention for result in results if result.attention]:
        figures["attention"] = draw_attention_figure(rgb, points, pass_image, attentions, mask, mask_name)
        if attentions[0].matrix is None:
            notes.append("The cross-attention matrix is omitted: the model was trained without its loss.")
    elif get_grafting(recorder.model):
        notes.append("The attention is omitted: its window has too many positions to draw the matrix.")
    else:
        notes.append("The attention is omitted: the decoder has no Grafting module.")
