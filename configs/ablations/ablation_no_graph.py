# WiGNet with k=1: each node's only neighbor is itself.
_base_ = "ablation_full.py"

model = dict(detail=dict(backbone=dict(k=1)))
