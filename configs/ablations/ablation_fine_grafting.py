# Grafting on a grid twice as fine.
_base_ = "ablation_full.py"

model = dict(decoder=dict(stride=8))
