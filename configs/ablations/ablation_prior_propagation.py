# A second graph, whose neighbors are chosen by color and whose messages are the prior.
_base_ = "ablation_full.py"

model = dict(detail=dict(propagation=dict(stage_count=2, window_size=16, k=16)))
