# The reference config with only the losses of PGNet's paper, and one for the coarse mask.
_base_ = "wignet_grafting_uhrsd.py"

model = dict(
    losses=[
        dict(type="CoarseLoss"),
        dict(type="MaskLoss"),
        dict(type="SideLoss", weight=0.125),
        dict(type="AttentionLoss"),
    ],
    train_cfg=dict(widest_error=None),
)
