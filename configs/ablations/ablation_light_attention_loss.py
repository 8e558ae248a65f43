# The attention-guided loss at a tenth of its weight.
_base_ = "ablation_full.py"

model = dict(train_cfg=dict(attention_weight=0.1))
