# The reference config on UHRSD: WiGNet-Ti on native pixels, with ResNet-18 for context.
_base_ = ["_base_/data.py", "_base_/schedule.py", "_base_/runtime.py"]

model = dict(
    type="GraftingSegmentor",
    view_size=448,
    context=dict(
        backbone=dict(type="TimmEncoder", name="resnet18.tv_in1k", out_indices=(2, 3, 4), pretrained=True)
    ),
    context_head=dict(channels=(128, 64, 64, 32), attention_layers=2),
    detail=dict(
        backbone=dict(type="WiGNet", arch="ti", always_shift=True, drop_path_rate=0.1),
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        pretrained="wigseg://lite",  # Its slim WiGNet, widened. None starts from random weights.
    ),
    grafting=dict(window_size=16),
    decoder=dict(stride=16),
    coarse_gain=2,
    losses=[
        dict(type="CoarseLoss"),
        dict(type="MaskLoss"),
        dict(type="SideLoss", weight=0.125),
        dict(type="EdgeLoss", weight=0.5),
        dict(type="GradientLoss", weight=5),
        dict(type="SettledLoss", weight=0.01),
        dict(type="AttentionLoss"),
    ],
    train_cfg=dict(rehearse=0.5, widest_error=24),
    # Tiles are as large as the training crops.
    test_cfg=dict(second_look=True, passes=(1024,), tile=448, halo=32),
)
