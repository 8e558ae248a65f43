# The small model's context branch, on small inputs: a step's cost grows with their area.
_base_ = ["../_base_/small_model.py", "../_base_/context_recipe.py"]

model = dict(
    detail=None,
    losses=[dict(type="CoarseLoss", boundary_gain=5), dict(type="MultiMaskLoss", weight=0.5)],
    train_cfg=dict(_delete_=True, view_sizes=(196, 224, 252)),
)

train_dataloader = dict(batch_size=8, sampler=dict(type="InfiniteSampler"))
# At 1e-3 the new head learns so slowly that the adapters destroy the pretrained features in its place.
optim_wrapper = dict(
    optimizer=dict(lr=6e-3),
    paramwise_cfg=dict(custom_keys={"context.backbone": dict(lr_mult=0.03, muon=False)}),
)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=1000, val_interval=1000)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=100))
log_processor = dict(by_epoch=False)
