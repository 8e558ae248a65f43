# mmseg's stock UPerNet with WiGNet-Ti as its backbone.
_base_ = "mmseg::upernet/upernet_r50_4xb4-80k_ade20k-512x512.py"

custom_imports = dict(imports=["wigseg.models"])
model = dict(
    pretrained=None,
    backbone=dict(_delete_=True, type="WiGNet", arch="ti", norm_cfg=dict(type="SyncBN")),
    decode_head=dict(in_channels=[48, 96, 240, 384]),
    auxiliary_head=dict(in_channels=240),
)
