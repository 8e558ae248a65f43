# Fine-tunes the small model on your own pairs. Its encoder's adapters train too.
_base_ = ["_base_/small_model.py", "_base_/fine_tuning.py"]

load_from = "wigseg://small"
model = dict(train_cfg=dict(view_sizes=(224, 252), norm_momentum=0.01))
crops_per_photo = 2
train_dataloader = dict(dataset=dict(repeat=3))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"context.backbone": dict(lr_mult=0.2, muon=False)}))
