# The lite model, step 3: the default model's detail branch adapts to this context, with no CNN branch.
_base_ = "../_base_/lite_recipe.py"

model = dict(
    init_cfg=[
        dict(type="Pretrained", checkpoint="work_dirs/lite_2_distil/best.pth"),
        dict(type="Pretrained", checkpoint="wigseg://shipped", parts=("detail", "decoder")),
    ],
    train_cfg=dict(freeze_context=True, norm_momentum=0.02),
)

crop_size = 128
crops_per_photo = 7
pipeline = [
    dict(type="LoadPair"),
    *_base_.views,
    dict(type="SplitPhoto", native=0.2, ratios=(1.4, 11), max_zoom=8, on_edge=0.8),
    _base_.restitch,
    _base_.hairy_priors,
    dict(type="SimulateDoubt", p=0.15),
    dict(type="PackCrops"),
]
train_dataloader = dict(batch_size=3, dataset=dict(pipeline=pipeline, indices=list(range(0, 10053, 3))))
optim_wrapper = dict(optimizer=dict(lr=1e-3, betas=(0.9, 0.99), weight_decay=0.02))
train_cfg = dict(max_epochs=1, val_interval=1)
