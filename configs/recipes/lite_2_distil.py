# The lite model, step 2: larger inputs, with the default model as its teacher.
_base_ = "../_base_/lite_recipe.py"

model = dict(
    view_size=256,
    detail=None,
    init_cfg=dict(type="Pretrained", checkpoint="work_dirs/lite_1_context/best.pth"),
    losses=[
        dict(type="CoarseLoss"),
        dict(type="DistillationLoss", teacher="wigseg://shipped", channels=(256, 512)),
    ],
    train_cfg=dict(_delete_=True),
)

crops_per_photo = 0
pipeline = [
    dict(type="LoadPair"),
    dict(type="KeepWhole", size=336),
    *_base_.views,
    dict(type="SplitPhoto"),
    _base_.color_augmentation,
    dict(type="PackCrops"),
]
train_dataloader = dict(batch_size=16, dataset=dict(pipeline=pipeline))
optim_wrapper = dict(
    optimizer=dict(lr=8e-4), paramwise_cfg=dict(custom_keys={"context.backbone": dict(lr_mult=0.3)})
)
train_cfg = dict(max_epochs=4, val_interval=4)
