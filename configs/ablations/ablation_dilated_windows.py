# Each stage's first block has dilated windows that span 128 pixels.
_base_ = "ablation_full.py"

model = dict(detail=dict(backbone=dict(dilations=(4, 2, 1))))
