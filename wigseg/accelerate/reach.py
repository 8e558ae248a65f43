"""Receptive field declarations, which allow a module to run on row chunks of a feature map."""

from torch import nn

from wigseg.accelerate.guards import BATCH_NORMS, has_hooks

_local_types: set[type] = {nn.Identity, nn.Linear, nn.ReLU, nn.GELU, nn.SiLU, nn.Dropout, nn.Sequential}


def local[Layer: type[nn.Module]](cls: Layer) -> Layer:
    """Declare that the receptive field of `cls` is that of its layers, or the one that its `Reach` states.

    A subclass does not inherit the declaration, since it may compute anything.
    """
    _local_types.add(cls)
    return cls


def _is_pointwise(layer: nn.Module) -> bool:
    if type(layer) in BATCH_NORMS:
        return bool(layer.track_running_stats)
    return type(layer) in _local_types or (type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1)


def _list_kernels(module: nn.Module) -> list[tuple] | None:
    """The geometry of each spatial convolution, or None if some layer's receptive field is unknown."""
    kernels = []
    for layer in module.modules():
        if type(layer) is nn.Conv2d:
            if layer.kernel_size + layer.stride != (1, 1, 1, 1):
                kernels.append((layer.kernel_size, layer.stride, layer.dilation, layer.padding_mode))
        elif not _is_pointwise(layer):
            return None
    return kernels


class Reach:
    """A module's receptive field, which lets its `in_bands` method run in row chunks.

    Create it after the module's layers. Rows are those of the method's highest-resolution input.

    Args:
        values: The element count of the method's largest intermediate tensor, per position of that input.
        halo: The receptive field's radius in rows; a multiple of `align`.
        align: A chunk must start at a multiple of this. A `WindowGrid` argument aligns it to its windows.
        in_strides, out_stride: The stride of each input and of the output, in rows.
    """

    def __init__(
        self,
        module: nn.Module,
        values: int,
        halo: int = 0,
        align: int = 1,
        in_strides: tuple[int, ...] = (1,),
        out_stride: int = 1,
    ) -> None:
        self.values, self.halo, self.align = max(values, 1), halo, align
        self.in_strides, self.out_stride = in_strides, out_stride
        self._kernels = _list_kernels(module)

    def is_valid_for(self, module: nn.Module) -> bool:
        """Whether the kernels are as declared, and no layer is in training mode or has hooks."""
        if self._kernels is None or self._kernels != _list_kernels(module):
            return False
        return not any(
            layer.training or (layer is not module and has_hooks(layer)) for layer in module.modules()
        )
