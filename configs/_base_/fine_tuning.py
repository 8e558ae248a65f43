# The fine-tuning settings of all included models.
_base_ = ["data.py", "schedule.py", "runtime.py"]

crop_size = 128
# Only flips, so that the feature cache holds two inputs for each image.
pipeline = [
    dict(type="LoadPair"),
    dict(type="Reframe", trim=0),
    # Half of the samples become generated scenes, without which the head forgets all other objects.
    dict(type="ReplayScenes"),
    dict(type="SplitPhoto", native=0.4, ratios=(1.5, 4)),
    dict(type="SimulatePriors", above_side=1536, p=0.1),
    dict(type="SimulateDoubt", p=0.1),
    dict(type="PackCrops"),
]
train_dataloader = dict(
    batch_size=4, num_workers=1, dataset=dict(sets=["train"], repeat=6, pipeline=pipeline)
)
val_dataloader = dict(num_workers=0, dataset=dict(sets=["train"]))
test_dataloader = dict(dataset=dict(sets=["test"]))
# The head must learn which object is meant, while the detail branch should keep what it knows of edges.
optim_wrapper = dict(
    type="MixedPrecisionWrapper",
    optimizer=dict(lr=3e-4),
    paramwise_cfg=dict(custom_keys={"context_head": dict(lr_mult=6)}),
)
train_cfg = dict(max_epochs=10, val_interval=2)
default_hooks = dict(before_and_after=dict(type="BeforeAfterHook"))
