crop_size = 512
crops_per_photo = 2

color_augmentation = dict(
    type="Augment",
    transforms=[
        dict(type="RandomBrightnessContrast"),
        dict(type="HueSaturationValue", p=0.3),
        dict(type="ToGray", p=0.05),
    ],
)
train_pipeline = [
    dict(type="LoadPair"),
    dict(type="Reframe", closer=0.3),
    dict(type="SplitPhoto"),
    color_augmentation,
    dict(type="SimulatePriors", above_side=2048, p=0.3),
    dict(type="SimulateDoubt", p=0.2),
    dict(type="PackCrops"),
]
whole_photo_pipeline = [dict(type="LoadPair"), dict(type="PackPhoto")]

train_dataloader = dict(
    batch_size=8,  # Images, not crops.
    num_workers="auto",  # As many as the cores allow.
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="SaliencyDataset", data_root="data", sets=["UHRSD-TR"], split="train", pipeline=train_pipeline
    ),
)
# Validation takes the training sets' hold-out.
val_dataloader = dict(
    batch_size=1,
    num_workers=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="SaliencyDataset",
        data_root="data",
        sets=["UHRSD-TR"],
        split="val",
        pipeline=whole_photo_pipeline,
    ),
)
test_dataloader = dict(
    batch_size="auto",  # Several images on a GPU.
    num_workers="auto",
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="SaliencyDataset", data_root="data", sets=["UHRSD-TE"], pipeline=whole_photo_pipeline),
)
val_evaluator = dict(type="SaliencyMetric")
test_evaluator = dict(type="SaliencyMetric")
