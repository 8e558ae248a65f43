# The lite model: the pretrained detail branch learns the features and errors of its context branch.
_base_ = ["../_base_/lite_model.py", "../_base_/detail_recipe.py"]

model = dict(
    init_cfg=[
        dict(type="Pretrained", checkpoint="work_dirs/lite_context/best.pth"),
        dict(
            type="Pretrained", checkpoint="work_dirs/detail_pretraining/best.pth", parts=("detail", "decoder")
        ),
    ],
    train_cfg=dict(freeze_context=True, norm_momentum=0.02),
)

pipeline = [*_base_.before_split, dict(_base_.split, ratios=(1.4, 11)), *_base_.after_split]
train_dataloader = dict(dataset=dict(pipeline=pipeline))
optim_wrapper = dict(optimizer=dict(lr=6e-4))
train_cfg = dict(max_epochs=1, val_interval=1)
