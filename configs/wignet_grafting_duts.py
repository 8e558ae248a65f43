# The reference config on DUTS, whose images are 400 pixels long.
_base_ = "wignet_grafting_uhrsd.py"

sets = ["DUTS-TR"]
crop_size = 256
train_dataloader = dict(dataset=dict(sets=sets))
val_dataloader = dict(dataset=dict(sets=sets))
test_dataloader = dict(dataset=dict(sets=["DUTS-TE"]))
model = dict(test_cfg=dict(tile=192))
