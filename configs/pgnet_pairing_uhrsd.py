# PGNet's pairing and schedule in our decoder: a baseline. pgnet_uhrsd.py is PGNet itself.
_base_ = ["_base_/data.py", "_base_/pgnet_schedule.py", "_base_/runtime.py"]

model = dict(
    type="GraftingSegmentor",
    view_size=224,
    context=dict(
        backbone=dict(
            type="TimmEncoder",
            name="swin_tiny_patch4_window7_224.ms_in1k",
            out_indices=(1, 2, 3),
            pretrained=True,
        )
    ),
    detail=dict(
        backbone=dict(type="TimmEncoder", name="resnet18.tv_in1k", out_indices=(1, 2, 3, 4), pretrained=True)
    ),
    grafting=dict(window_size=None),
    decoder=dict(stride=32),
    train_cfg=dict(crop_sizes=(960, 992, 1024, 1056, 1088), settled_weight=0),
    test_cfg=dict(resize=(1024, 1024), dense=True),
)

crop_size = 1024
crops_per_photo = 1
pipeline = [
    dict(type="LoadPair"),
    dict(
        type="Augment",
        transforms=[
            dict(type="RandomCropFromBorders"),
            dict(
                type="Resize", height=1024, width=1024, area_for_downscale="image_mask", mask_interpolation=1
            ),
            dict(type="HorizontalFlip"),
        ],
    ),
    dict(type="SplitPhoto", native=1),
    dict(type="PackCrops"),
]
train_dataloader = dict(batch_size=16, dataset=dict(pipeline=pipeline))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"context.backbone": dict(lr_mult=0.1)}))
