# The reference config on PGNet's mix of UHRSD and four times HRSOD.
_base_ = "wignet_grafting_uhrsd.py"

sets = ["UHRSD-TR"] + 4 * ["HRSOD-TR"]
train_dataloader = dict(dataset=dict(sets=sets))
val_dataloader = dict(dataset=dict(sets=sets))
test_dataloader = dict(dataset=dict(sets=["UHRSD-TE", "HRSOD-TE"]))
