"""int8 dynamic quantization of a frozen linear layer. A processor with VNNI runs it twice as fast."""

import torch
from torch import Tensor

INT8_MAX, ZERO_POINT = 127, 128


class Int8Linear:
    """Each token and each output channel has its own scale, so outlier tokens do not affect the others."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / INT8_MAX
        quantized_weight = (weight / self.scales[:, None]).round().to(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(quantized_weight, None)
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self.bias = (weight.new_zeros(()) if bias is None else bias).bfloat16()

    def __call__(self, x: Tensor) -> Tensor:
        """(..., C) -> bfloat16 (..., C')."""
        # INT8_MAX - 1, since bfloat16 may round a quotient up.
        scales = x.abs().amax(-1, keepdim=True).bfloat16().clamp_(min=1e-12).div_(INT8_MAX - 1)
        signed = (x.bfloat16() / scales).round_().to(torch.int8)
        unsigned = signed.view(torch.uint8).add_(ZERO_POINT)  # oneDNN is fast only on uint8 inputs.
        input_arguments = (unsigned, 1.0, ZERO_POINT)
        weight_arguments = (self.weight, self.scales, self.zero_points)
        output_arguments: tuple = (1.0, 0, torch.bfloat16, "none", [], "")  # No scale and no activation.
        product = torch.ops.onednn.qlinear_pointwise(
            *input_arguments, *weight_arguments, None, *output_arguments
        )
        return torch.addcmul(self.bias, product, scales, out=product)
