"""The boundary metrics BDE and mBA. Binary images are bit-packed, 64 pixels per word."""

import cv2
import numpy as np

from wigseg.io.masks import MASK_THRESHOLD

# With fewer pixels than this per boundary point, a distance transform is faster than a k-d tree.
MAX_PIXELS_PER_BOUNDARY_POINT = 64
SMALL_IMAGE_PIXELS = 2**18  # Up to this size it is faster too, and avoids importing scipy.


def _pack_bits(binary: np.ndarray) -> np.ndarray:
    """bool (H, W) -> uint64 (H, words), with at least one zero padding bit after each row."""
    packed = np.zeros((len(binary), binary.shape[1] // 64 * 8 + 8), np.uint8)
    packed[:, : -(-binary.shape[1] // 8)] = np.packbits(binary, axis=1, bitorder="little")
    return packed.view("<u8")


def _count_bits(bits: np.ndarray) -> int:
    return int(np.bitwise_count(bits).sum(dtype=np.int64))


def _shift_horizontally(bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's left and right neighbor. The padding bit separates the rows."""
    words = bits.ravel()
    left, right = words << 1, words >> 1
    left[1:] |= words[:-1] >> 63
    right[:-1] |= words[1:] << 63
    return left.reshape(bits.shape), right.reshape(bits.shape)


def _find_boundary_points(binary: np.ndarray) -> np.ndarray:
    """Return the coordinates (N, 2) where the central difference is nonzero, or else the image border."""
    height, width = binary.shape
    bits = _pack_bits(binary)
    left, right = _shift_horizontally(bits)
    last_word, last_bit = divmod(width - 1, 64)
    left[:, 0] |= bits[:, 0] & 1  # At the border, the difference is one-sided.
    right[:, last_word] |= bits[:, last_word] & np.uint64(1 << last_bit)
    rows = np.concatenate([bits[:1], bits, bits[-1:]])
    gradient_bits = ((left ^ right) | (rows[:-2] ^ rows[2:])) & _pack_bits(np.ones((1, width), bool))
    y, word = gradient_bits.nonzero()
    if not len(y):
        return np.argwhere(
            np.pad(np.zeros((height, width), bool)[1:-1, 1:-1], 1, constant_values=True)[:height, :width]
        )
    index, bit = (
        np.unpackbits(gradient_bits[y, word].view(np.uint8), bitorder="little").reshape(-1, 64).nonzero()
    )
    return np.stack([y[index], 64 * word[index] + bit], axis=1)


def _compute_mean_distance(points: np.ndarray, targets: np.ndarray, shape: tuple[int, ...]) -> float:
    pixel_count = shape[0] * shape[1]
    if (
        pixel_count <= SMALL_IMAGE_PIXELS
        or (len(points) + len(targets)) * MAX_PIXELS_PER_BOUNDARY_POINT > pixel_count
    ):
        non_targets = np.ones(shape, np.uint8)
        non_targets[tuple(targets.T)] = 0
        distances = cv2.distanceTransform(non_targets, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[tuple(points.T)]
        # Squared distances are integers, which restores what float32 lost.
        return float(np.sqrt(np.rint(distances.astype(np.float64) ** 2)).mean())
    from scipy.spatial import KDTree

    return float(KDTree(targets, leafsize=32, balanced_tree=False).query(points)[0].mean())


def compute_boundary_displacement(prediction: np.ndarray, mask: np.ndarray) -> float:
    """Return the BDE in pixels of two uint8 (H, W) arrays."""
    predicted, ground_truth = (
        _find_boundary_points(prediction > 127),
        _find_boundary_points(mask > MASK_THRESHOLD),
    )
    return (
        _compute_mean_distance(predicted, ground_truth, mask.shape)
        + _compute_mean_distance(ground_truth, predicted, mask.shape)
    ) / 2


def _dilate_bits(bits: np.ndarray, valid_bits: np.ndarray, radii: list[int]) -> list[np.ndarray]:
    """Dilate `bits` by OpenCV's disk of each radius, decomposed into horizontal runs."""
    half_widths = {
        r: cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * r + 1,) * 2)[r:].sum(1) // 2 for r in radii
    }
    results = {radius: np.zeros_like(bits) for radius in radii}
    for half_width in range(max(radii) + 1):
        if half_width:
            left, right = _shift_horizontally(bits)
            left |= right
            left |= bits
            bits = np.bitwise_and(left, valid_bits, out=left)
        for radius, result in results.items():
            for rows in (half_widths[radius] == half_width).nonzero()[0]:
                result[rows:] |= bits[: max(len(bits) - rows, 0)]
                result[: max(len(bits) - rows, 0)] |= bits[rows:]
    return [results[radius] for radius in radii]


def compute_boundary_accuracy(prediction: np.ndarray, mask: np.ndarray) -> float | None:
    """Return the mBA of two uint8 (H, W) arrays, or None if `mask` has no boundary."""
    height, width = mask.shape
    ground_truth, valid_bits = _pack_bits(mask > MASK_THRESHOLD), _pack_bits(np.ones((1, width), bool))
    if _count_bits(ground_truth) in (0, mask.size):
        return None
    errors = ground_truth ^ _pack_bits(prediction > MASK_THRESHOLD)
    radii = [1 + int(((width + height) / 300 - 1) / 5 * step) for step in range(5)]
    near_object, near_background = (
        _dilate_bits(bits, valid_bits, radii) for bits in (ground_truth, ground_truth ^ valid_bits)
    )
    bands = map(np.bitwise_and, near_object, near_background)
    return float(np.mean([1 - _count_bits(band & errors) / _count_bits(band) for band in bands]))
