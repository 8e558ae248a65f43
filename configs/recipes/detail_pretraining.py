# The detail branch that the small and large models start from: lite's, trained further on thin parts.
_base_ = ["../_base_/lite_model.py", "../_base_/detail_recipe.py"]

load_from = "wigseg://lite"
model = dict(train_cfg=dict(freeze_context=True, norm_momentum=0.02))

pipeline = [*_base_.before_split, dict(_base_.split, ratios=(1.4, 11)), *_base_.after_split]
train_dataloader = dict(batch_size=4, sampler=dict(type="InfiniteSampler"), dataset=dict(pipeline=pipeline))
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=300, val_interval=300)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=100))
log_processor = dict(by_epoch=False)
