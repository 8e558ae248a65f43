"""Attention within windows. Queries, keys and values are (windows, heads, n, d)."""

import torch.nn.functional as F
from torch import Tensor

from wigseg.ops.mode import is_reference_mode


def attention_weights(query: Tensor, key: Tensor, valid: Tensor) -> Tensor:
    """softmax(QKᵀ/√d), (windows, heads, n, n), over the keys for which `valid` (windows, n) is true."""
    scores = query @ key.mT * query.shape[-1] ** -0.5
    return (scores + valid[:, None, None].to(scores.dtype).log()).softmax(-1)  # log 0 = −∞


def compute_window_attention(query: Tensor, key: Tensor, value: Tensor, valid: Tensor) -> Tensor:
    if is_reference_mode():  # torch's FLOP counter does not count fused attention on the CPU.
        return attention_weights(query, key, valid) @ value
    return F.scaled_dot_product_attention(query, key, value, valid[:, None, None])
