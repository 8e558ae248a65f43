# mmseg's stock Semantic FPN with WiGNet-Ti as its backbone.
_base_ = "mmseg::sem_fpn/fpn_r50_4xb2-80k_cityscapes-512x1024.py"

custom_imports = dict(imports=["wigseg.models"])
model = dict(
    pretrained=None,
    backbone=dict(_delete_=True, type="WiGNet", arch="ti", norm_cfg=dict(type="SyncBN")),
    neck=dict(in_channels=[48, 96, 240, 384]),
)
