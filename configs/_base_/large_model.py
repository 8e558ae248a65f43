# The large model: an adapted DINOv2-B, with a larger zoom pass.
_base_ = "small_model.py"

model = dict(
    view_size=504,
    context=dict(backbone=dict(name="vit_base_patch14_dinov2.lvd142m", frozen_blocks=0)),
    test_cfg=dict(global_size=336, passes=(1280,), sure=5),
)
