# The two branches' features are only concatenated: no grafting, and no loss for it.
_base_ = "ablation_full.py"

model = dict(grafting=None)
