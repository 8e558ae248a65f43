# The matting network, which gives every model's cut-outs their soft edges.
_base_ = ["../_base_/data.py", "../_base_/schedule.py", "../_base_/runtime.py"]

model = dict(type="Matter")

crop_size = 128
crops_per_photo = 8
pipeline = [
    dict(type="LoadPair"),
    dict(type="SplitPhoto", native=0.1, ratios=(1.8, 6), max_zoom=5, on_edge=0.92),
    # Re-composited crops show what solid objects look like in real images.
    dict(type="RedrawCrops", above_zoom=0, textures="data/textures", stitch=0.25, hair=0.6, matte=True),
    dict(type="SimulateDecisions"),
    dict(type="PackCrops"),
]
train_dataloader = dict(batch_size=2, num_workers=0, dataset=dict(sets=["DUTS-TR"], pipeline=pipeline))
optim_wrapper = dict(optimizer=dict(lr=3e-3, betas=(0.9, 0.99), weight_decay=0.02))
train_cfg = dict(max_epochs=1)
# No public set of true mattes is large enough to hold out from. docs/cutouts.md has the scores.
val_dataloader = val_evaluator = val_cfg = test_dataloader = test_evaluator = test_cfg = None
default_hooks = dict(logger=dict(interval=200))
log_processor = dict(window_size=200)
