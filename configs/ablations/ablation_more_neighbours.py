# A graph with twice the neighbors.
_base_ = "ablation_full.py"

model = dict(detail=dict(backbone=dict(k=18)))
