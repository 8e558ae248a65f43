"""Zhang and Suen's thinning (1984). Each iteration visits only the pixels whose neighborhood has changed."""

import cv2
import numpy as np

# (row, column), clockwise. Bit i of a pixel's code is set if neighbor i is foreground.
NEIGHBOR_OFFSETS = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1))
FIRST_PASS, SECOND_PASS = 1, 2
# HCE is defined by scikit-image's skeleton, which departs from the paper's rule for these codes.
_CODES_BY_PASSES = {
    0: (48, 129),
    FIRST_PASS: (3, 6, 11, 12, 14, 131, 134, 161, 194, 198),
    SECOND_PASS: (24, 26, 56, 96, 104, 108, 176, 192, 224),
    FIRST_PASS | SECOND_PASS: (10, 40, 130, 160),
}


def _build_removal_table() -> np.ndarray:
    """uint8 (256,): for each code, the passes that remove the pixel."""
    bits = (np.arange(256) >> np.arange(8)[:, None] & 1).astype(bool)  # (8, 256)
    north, east, south, west = bits[1::2]
    neighbor_counts, transition_counts = bits.sum(0), (bits & ~np.roll(bits, 1, axis=0)).sum(0)
    is_simple = (neighbor_counts >= 2) & (neighbor_counts <= 6) & (transition_counts == 1)
    first, second = ~(east & south & (north | west)), ~(north & west & (east | south))
    table = (is_simple * (FIRST_PASS * first + SECOND_PASS * second)).astype(np.uint8)
    for passes, codes in _CODES_BY_PASSES.items():
        table[list(codes)] = passes
    return table


def compute_skeleton(region: np.ndarray) -> np.ndarray:
    """bool (H, W) -> bool (H, W), equal to scikit-image's `skeletonize`."""
    table, padded = _build_removal_table(), np.pad(region, 1)
    kernel = np.zeros((3, 3), np.float32)
    kernel[tuple(np.transpose(NEIGHBOR_OFFSETS) + 1)] = 2 ** np.arange(8)
    # The background has code 0, which no pass removes.
    codes = (cv2.filter2D(padded.view(np.uint8), -1, kernel, borderType=cv2.BORDER_CONSTANT) * padded).ravel()
    skeleton, is_queued = padded.ravel(), cv2.LUT(codes, table).ravel() > 0
    candidates, current_pass = np.flatnonzero(is_queued), FIRST_PASS
    while len(candidates):
        passes = table[codes[candidates]]
        removed = candidates[passes & current_pass > 0]
        skeleton[removed] = codes[removed] = 0
        current_pass ^= FIRST_PASS | SECOND_PASS
        is_queued[candidates] = is_waiting = passes == current_pass
        queue = [candidates[is_waiting]]
        for bit, (row, column) in enumerate(NEIGHBOR_OFFSETS):
            neighbors = removed - (row * padded.shape[1] + column)  # Their neighbor `bit` is removed.
            codes[neighbors] = updated = codes[neighbors] & (255 - 2**bit)
            neighbors = neighbors[table.take(updated) > 0]
            queue.append(neighbors[~is_queued[neighbors]])
            is_queued[queue[-1]] = True
        candidates = np.concatenate(queue)
    return skeleton.reshape(padded.shape)[1:-1, 1:-1]
