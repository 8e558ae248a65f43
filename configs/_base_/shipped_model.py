# The default model as its weights file describes it: a frozen DINOv2-B for context, and a slim WiGNet with
# the front of a frozen ResNet-18 grafted onto it.
_base_ = "slim_detail.py"

model = dict(
    view_size=336,
    context=dict(
        backbone=dict(
            type="FrozenEncoder",
            name="vit_base_patch14_dinov2.lvd142m",
            out_indices=(5, 8, 11),
            img_size=336,
            cache_dir="work_dirs/features",
            integers=True,
        )
    ),
    context_head=dict(channels=(192, 64, 32), attention_layers=2, dropout=0.1),
    part_consensus=dict(gain=8),
    cnn=dict(backbone=dict(type="ResNetFront", external=True), drop=0.2),
    test_cfg=dict(passes=(960,), cnn_side=2048, sure=5),
)
