# Trains a context branch alone.
_base_ = "zoo_recipe.py"

crops_per_photo = 0
pipeline = [
    dict(type="LoadPair"),
    dict(type="AddThinParts", p=0.15),
    dict(type="PasteObjects", backgrounds="data/backgrounds", p=0.08, empty=0.035),
    dict(
        type="Augment",
        transforms=[dict(type="Affine", rotate=(-25, 25), border_mode=4, mask_interpolation=1, p=0.25)],
    ),
    dict(type="Reframe", trim=0.7, most=0.18, closer=0.4),
    dict(
        type="Augment",
        transforms=[
            *_base_.color_augmentation["transforms"],
            dict(type="RandomGamma", gamma_limit=(60, 160), p=0.2),
            dict(type="Sharpen", p=0.1),
        ],
    ),
    dict(type="SplitPhoto"),
    dict(type="PackCrops"),
]
train_dataloader = dict(dataset=dict(pipeline=pipeline))
