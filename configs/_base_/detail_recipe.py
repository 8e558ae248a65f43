# Trains a detail branch. Each config sets SplitPhoto's `ratios` for long edges of 400 to 3,200 pixels.
_base_ = "zoo_recipe.py"

crop_size = 128
crops_per_photo = 8
before_split = [
    dict(type="LoadPair"),
    dict(type="AddThinParts", p=0.22),
    dict(type="Reframe", trim=0.6, most=0.15, closer=0.35),
    _base_.color_augmentation,
]
split = dict(type="SplitPhoto", native=0.2, max_zoom=8, on_edge=0.8)
after_split = [
    dict(
        type="RedrawCrops",
        above_zoom=1.6,
        p=0.15,
        textures="data/textures",
        stitch=0.55,
        stitch_zoom=5,
        hair=0.35,
        tighten=0.25,
    ),
    dict(type="SimulatePriors", above_side=1700, p=0.25, on_hair=0.8),
    dict(type="SimulateDoubt", p=0.12),
    dict(type="PackCrops"),
]
train_dataloader = dict(batch_size=8)
optim_wrapper = dict(optimizer=dict(lr=1e-3, betas=(0.9, 0.99), weight_decay=0.02))
