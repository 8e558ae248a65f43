"""WiGNet as timm models. Importing this module registers `wignet_ti`, `wignet_s` and `wignet_m`.

`python -m wigseg.timm_models SCRIPT ...` runs one of timm's scripts with them registered.
"""

import runpy
import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from wigseg.errors import WigsegError
from wigseg.models.backbones.wignet import WiGNet
from wigseg.models.layers import Conv


class WiGNetClassifier(WiGNet):
    """The backbone with the paper's head, behind timm's interface. Its weights load into `WiGNet`."""

    def __init__(
        self,
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        head_channels: int = 1024,
        **backbone: Any,
    ) -> None:
        super().__init__(in_channels=in_chans, **backbone)
        self.num_features, self.head_hidden_size = self.channels[-1], head_channels
        self.feature_info = [
            {"num_chs": width, "reduction": stride, "module": f"stages.{index}"}
            for index, (width, stride) in enumerate(zip(self.channels, self.strides, strict=True))
        ]
        hidden = Conv(self.num_features, head_channels, activation="gelu")
        self.head: Any = nn.Sequential(
            OrderedDict(pool=nn.Identity(), hidden=hidden, drop=nn.Dropout(drop_rate))
        )
        self.reset_classifier(num_classes, global_pool)
        for conv in self.modules():  # The authors' initialization, which their learning rate assumes.
            if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                nn.init.kaiming_normal_(conv.weight)
                nn.init.zeros_(conv.bias)

    def get_classifier(self) -> nn.Module:
        return self.head.classes

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool not in (None, "avg", ""):
            raise WigsegError(f"global_pool must be 'avg' or '', not {global_pool!r}")
        if global_pool is not None:
            self.global_pool = global_pool
            self.head.pool = nn.AdaptiveAvgPool2d(1) if global_pool else nn.Identity()
        self.num_classes = num_classes
        self.head.classes = (
            Conv(self.head_hidden_size, num_classes, norm_cfg=None) if num_classes else nn.Identity()
        )

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.with_cp = enable

    def no_weight_decay(self) -> set[str]:
        return {"pos_embed"}

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"stem": r"^stem|^pos_embed", "blocks": r"^stages\.(\d+)"}

    def _resolve_stage_indices(self, indices: int | Sequence[int] | None) -> list[int]:
        stages = list(range(len(self.stages)))
        if indices is None or isinstance(indices, int):
            return stages[-(indices or 0) :]
        return [stages[index] for index in indices]

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        intermediates_only: bool = False,
        **unused: Any,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        feature_maps = super().forward(x)
        selected = [feature_maps[index] for index in self._resolve_stage_indices(indices)]
        return selected if intermediates_only else (feature_maps[-1], selected)

    def prune_intermediate_layers(
        self, indices: int | Sequence[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        stage_indices = self._resolve_stage_indices(indices)
        self.stages = self.stages[: max(stage_indices) + 1]
        self.out_indices = tuple(range(len(self.stages)))
        if prune_head:
            self.head = nn.Identity()
        return stage_indices

    def forward_features(self, x: Tensor) -> Tensor:
        """(B, in_chans, H, W) -> (B, num_features, H/32, W/32)."""
        return super().forward(x)[-1]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = (self.head[:-1] if pre_logits else self.head)(x)
        return x.flatten(1) if self.global_pool else x

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self.forward_head(self.forward_features(x))


def _create_classifier(size: str, pretrained: bool, **options: Any) -> WiGNetClassifier:
    return build_model_with_cfg(
        WiGNetClassifier,
        f"wignet_{size}",
        pretrained,
        feature_cfg={"feature_cls": "getter", "out_indices": options.pop("out_indices", (0, 1, 2, 3))},
        arch=options.pop("arch", size),
        **options,
    )


_INPUT_CONFIG = {"input_size": (3, 256, 256), "mean": (0.5,) * 3, "std": (0.5,) * 3, "crop_pct": 0.9}
_LAYER_CONFIG = {"first_conv": "stem.0.conv", "classifier": "head.classes.conv", "pool_size": (8, 8)}
default_cfgs = generate_default_cfgs(
    {f"wignet_{size}": _INPUT_CONFIG | _LAYER_CONFIG for size in ("ti", "s", "m")}
)


@register_model
def wignet_ti(pretrained: bool = False, **options: Any) -> WiGNetClassifier:
    return _create_classifier("ti", pretrained, **options)


@register_model
def wignet_s(pretrained: bool = False, **options: Any) -> WiGNetClassifier:
    return _create_classifier("s", pretrained, **options)


@register_model
def wignet_m(pretrained: bool = False, **options: Any) -> WiGNetClassifier:
    return _create_classifier("m", pretrained, **options)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
