# The reference config on HRSOD.
_base_ = "wignet_grafting_uhrsd.py"

sets = ["HRSOD-TR"]
train_dataloader = dict(dataset=dict(sets=sets))
val_dataloader = dict(dataset=dict(sets=sets))
test_dataloader = dict(dataset=dict(sets=["HRSOD-TE"]))
