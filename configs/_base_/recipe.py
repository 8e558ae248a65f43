# The shared settings of the recipes of both included models. docs/recipes.md has the commands.
_base_ = ["data.py", "schedule.py", "runtime.py"]

train_dataloader = dict(num_workers=0, dataset=dict(sets=["DUTS-TR"]))
val_dataloader = dict(num_workers=0, dataset=dict(sets=["DUTS-TR"]))
test_dataloader = dict(num_workers=0, dataset=dict(sets=["ECSSD"]))
default_hooks = dict(logger=dict(interval=200))
log_processor = dict(window_size=200)

# How each model's detail branch gets its crops and priors in the end.
restitch = dict(
    type="RedrawCrops",
    above_zoom=1.6,
    p=0.15,
    textures="data/textures",
    stitch=0.55,
    stitch_zoom=5,
    hair=0.35,
    tighten=0.25,
)
hairy_priors = dict(type="SimulatePriors", above_side=1500, p=0.3, on_hair=0.8)
