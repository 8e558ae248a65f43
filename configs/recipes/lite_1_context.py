# The lite model, step 1: the context branch, on small inputs, which are cheap.
_base_ = "../_base_/lite_recipe.py"

model = dict(view_size=192, context=dict(backbone=dict(pretrained=True)), detail=None)

crops_per_photo = 0
pipeline = [
    dict(type="LoadPair"),
    *_base_.views,
    dict(type="SplitPhoto"),
    _base_.color_augmentation,
    dict(type="PackCrops"),
]
train_dataloader = dict(batch_size=16, dataset=dict(pipeline=pipeline))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"context.backbone": dict(lr_mult=0.25)}))
train_cfg = dict(max_epochs=3, val_interval=3)
