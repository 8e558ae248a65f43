# Grafting with the attention-guided loss: a random detail branch learns on lite's frozen context branch.
_base_ = ["../_base_/lite_model.py", "../_base_/detail_recipe.py"]

model = dict(
    init_cfg=dict(type="Pretrained", checkpoint="wigseg://lite", parts=("context", "context_head")),
    train_cfg=dict(freeze_context=True, norm_momentum=0.02),
)

pipeline = [*_base_.before_split, dict(_base_.split, ratios=(1.4, 11)), *_base_.after_split]
train_dataloader = dict(dataset=dict(pipeline=pipeline))
optim_wrapper = dict(optimizer=dict(lr=3e-3))
train_cfg = dict(max_epochs=4, val_interval=4)  # 5,024 steps on DUTS-TR.
