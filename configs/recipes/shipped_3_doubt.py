# The default model, step 3: the detail branch, on uncertain priors.
_base_ = "../_base_/shipped_detail.py"

load_from = "work_dirs/shipped_2_detail/best.pth"
model = dict(train_cfg=dict(settled_weight=0.01), test_cfg=dict(passes=(1024,)))

pipeline = [
    dict(type="LoadPair"),
    _base_.split,
    _base_.redraw,
    _base_.priors,
    dict(type="SimulateDoubt", p=0.2),
    dict(type="PackCrops"),
]
train_dataloader = dict(dataset=dict(pipeline=pipeline))
optim_wrapper = dict(optimizer=dict(lr=2e-3))
train_cfg = dict(max_epochs=5, val_interval=5)
