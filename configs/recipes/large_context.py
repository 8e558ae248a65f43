# The large model's context branch.
_base_ = ["../_base_/large_model.py", "../_base_/context_recipe.py"]

model = dict(
    detail=None,
    losses=[dict(type="CoarseLoss", boundary_gain=5), dict(type="MultiMaskLoss", weight=0.5)],
    train_cfg=dict(_delete_=True, view_sizes=(280, 336, 392, 448, 504)),
)

train_dataloader = dict(batch_size=32)
optim_wrapper = dict(
    optimizer=dict(lr=3e-3),
    paramwise_cfg=dict(custom_keys={"context.backbone": dict(lr_mult=0.04, muon=False)}),
)
train_cfg = dict(max_epochs=20, val_interval=20)
