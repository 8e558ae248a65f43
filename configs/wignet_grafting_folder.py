# The reference config on your own pairs.
# --data DIR names a directory with images/ and masks/, or with train/ and test/ that each hold those.
_base_ = "wignet_grafting_uhrsd.py"

sets = ["train"]
train_dataloader = dict(dataset=dict(sets=sets))
val_dataloader = dict(dataset=dict(sets=sets))
test_dataloader = dict(dataset=dict(sets=["test"]))
