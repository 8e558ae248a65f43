import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from wigseg.regions import find_bounding_box, find_roi


@given(arrays(st.sampled_from([bool, np.uint8]), array_shapes(min_dims=2, max_dims=2, max_side=20)))
def test_find_bounding_box_any_mask_matches_nonzero(mask):
    for view in (mask, mask.T, mask[::2, ::2]):
        rows, columns = view.nonzero()
        expected = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) if len(rows) else (0,) * 4
        assert find_bounding_box(view) == expected
        assert (find_roi(view) is None) == (not len(rows))
