# The shared settings of every step of the included models' recipes. docs/recipes.md has the commands.
_base_ = ["data.py", "schedule.py", "runtime.py"]

train_dataloader = dict(
    collate_fn=dict(type="default_collate"), drop_last=True, dataset=dict(sets=["DUTS-TR"])
)
val_dataloader = dict(dataset=dict(sets=["DUTS-TR"]))
test_dataloader = dict(dataset=dict(sets=["ECSSD"]))
default_hooks = dict(logger=dict(interval=100))
log_processor = dict(window_size=100)
