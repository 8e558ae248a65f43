# The shared settings of steps 2 to 4 of the default model's recipe.
_base_ = "shipped_recipe.py"

model = dict(
    cnn=None, train_cfg=dict(freeze_context=True, settled_weight=0.1, rehearse=0.25, widest_error=None)
)

crop_size = 128
crops_per_photo = 4
train_dataloader = dict(batch_size=4)
optim_wrapper = dict(optimizer=dict(betas=(0.9, 0.99), weight_decay=0.02))

# The context input must match the cache. Native DUTS crops teach real edges, and synthesized ones fine edges.
split = dict(type="SplitPhoto", native=0.15, ratios=(1, 12), max_zoom=12, on_edge=0.88)
redraw = dict(type="RedrawCrops", above_zoom=2.2, p=0.15, textures="data/textures")
priors = dict(type="SimulatePriors", above_side=2048, p=0.35)
