# The reference config on PGNet's mix of DUTS and four times HRSOD.
_base_ = "wignet_grafting_uhrsd.py"

sets = ["DUTS-TR"] + 4 * ["HRSOD-TR"]
train_dataloader = dict(dataset=dict(sets=sets))
val_dataloader = dict(dataset=dict(sets=sets))
test_dataloader = dict(dataset=dict(sets=["HRSOD-TE", "DUTS-TE"]))
