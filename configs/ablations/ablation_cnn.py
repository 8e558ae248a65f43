# Residual 3×3 blocks in WiGNet's place, at the width that takes about as much time.
_base_ = "ablation_full.py"

model = dict(
    detail=dict(
        backbone=dict(
            _delete_=True,
            type="ResNetV1c",
            depth=18,
            stem_channels=32,
            base_channels=32,
            num_stages=3,
            strides=(1, 2, 2),
            dilations=(1, 1, 1),
            out_indices=(0, 1, 2),
        )
    )
)
