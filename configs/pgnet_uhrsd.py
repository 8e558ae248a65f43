# PGNet as published, with its schedule, on UHRSD.
_base_ = ["_base_/data.py", "_base_/pgnet_schedule.py", "_base_/runtime.py"]

model = dict(type="PGNet", pretrained=True, train_cfg=dict(view_sizes=(960, 992, 1024, 1056, 1088)))

crops_per_photo = 0
pipeline = [
    dict(type="LoadPair"),
    dict(type="Augment", transforms=[dict(type="Resize", height=1024, width=1024, mask_interpolation=1)]),
    dict(type="Reframe", trim=1, most=1 / 16),
    dict(type="SplitPhoto"),
    dict(type="PackCrops"),
]
train_dataloader = dict(batch_size=16, drop_last=True, dataset=dict(pipeline=pipeline))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"context.transformer": dict(lr_mult=0.1)}))
