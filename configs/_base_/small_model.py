# The small model: an adapted DINOv2-S is its context branch.
_base_ = "slim_detail.py"

model = dict(
    view_size=392,
    context=dict(
        backbone=dict(
            type="AdaptedEncoder",
            name="vit_small_patch14_dinov2.lvd142m",
            out_indices=(2, 5, 8, 11),
            frozen_blocks=5,
            integers=True,
        ),
        with_pixels=True,
    ),
    context_head=dict(type="MultiMaskHead", channels=(192, 64, 32), dropout=0.05, select_best=False),
    part_consensus=dict(gain=8),
    test_cfg=dict(global_size=252, passes=(960,), sure=4, tile=80, halo=8),
)
