# The default model, step 2: the detail branch.
_base_ = "../_base_/shipped_detail.py"

model = dict(
    init_cfg=dict(type="Pretrained", checkpoint="work_dirs/shipped_1_context/best.pth"),
    coarse_gain=1,
    train_cfg=dict(gradient_weight=0, settled_weight=0.01),
    test_cfg=dict(passes=(1024,), sure=4),
)

pipeline = [dict(type="LoadPair"), _base_.split, _base_.redraw, _base_.priors, dict(type="PackCrops")]
train_dataloader = dict(dataset=dict(pipeline=pipeline))
optim_wrapper = dict(optimizer=dict(lr=3e-3))
train_cfg = dict(max_epochs=3, val_interval=3)
