# The default model, step 4: the detail branch learns not to change a confident, correct prior.
_base_ = "../_base_/shipped_detail.py"

load_from = "work_dirs/shipped_3_doubt/best.pth"
model = dict(train_cfg=dict(norm_momentum=0.01))

pipeline = [
    dict(type="LoadPair"),
    # Crops that nearly all lie on an edge teach that whatever looks like one is one.
    dict(_base_.split, on_edge=0.55),
    _base_.redraw,
    _base_.priors,
    dict(type="SimulateDoubt", p=0.3),
    dict(type="PackCrops"),
]
train_dataloader = dict(dataset=dict(pipeline=pipeline))
optim_wrapper = dict(optimizer=dict(lr=6e-4))
train_cfg = dict(max_epochs=1, val_interval=1)
