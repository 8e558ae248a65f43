# The default model, step 6: the head learns zoomed crops, small objects and empty backgrounds.
# It comes last, so that step 5's priors are from a head that has not been trained on their inputs.
_base_ = "../_base_/shipped_recipe.py"

load_from = "work_dirs/shipped_5_cnn/best.pth"

crops_per_photo = 0
pipeline = [dict(type="LoadPair"), _base_.new_view, dict(type="SplitPhoto"), dict(type="PackCrops")]
train_dataloader = dict(dataset=dict(pipeline=pipeline, indices=_base_.every_second))
optim_wrapper = dict(optimizer=dict(lr=5e-4))
train_cfg = dict(max_epochs=1, val_interval=1)
# Without this, the head takes parts of a landscape for objects, and scores lower on the hold-out.
custom_hooks = [dict(type="BlendBackHook", keep=0.5)]
