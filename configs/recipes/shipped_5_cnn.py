# The default model, step 5: the pretrained CNN joins the detail branch.
_base_ = "../_base_/shipped_recipe.py"

model = dict(
    init_cfg=dict(
        type="Pretrained",
        checkpoint="work_dirs/shipped_4_settle/best.pth",
        parts=("context", "context_head", "detail", "decoder"),
    ),
    train_cfg=dict(freeze_context=True, norm_momentum=0.02),
)

crop_size = 128
crops_per_photo = 7
pipeline = [
    dict(type="LoadPair"),
    _base_.new_view,
    dict(type="SplitPhoto", native=0.2, ratios=(1.2, 9), max_zoom=8, on_edge=0.8),
    _base_.restitch,
    _base_.hairy_priors,
    dict(type="SimulateDoubt", p=0.12),
    dict(type="PackCrops"),
]
train_dataloader = dict(batch_size=3, dataset=dict(pipeline=pipeline, indices=_base_.every_second))
optim_wrapper = dict(optimizer=dict(lr=2e-3, betas=(0.9, 0.99), weight_decay=0.02))
train_cfg = dict(max_epochs=4, val_interval=4)
