# The default model, step 1: the context head.
_base_ = "../_base_/shipped_recipe.py"

model = dict(detail=None, cnn=None)

# No augmentation: a changed view would miss the feature cache.
crops_per_photo = 0
pipeline = [dict(type="LoadPair"), dict(type="SplitPhoto"), dict(type="PackCrops")]
train_dataloader = dict(dataset=dict(sets=["DUTS-TR", "empty"], pipeline=pipeline))
optim_wrapper = dict(optimizer=dict(type="AdamW"))
train_cfg = dict(max_epochs=5, val_interval=5)
