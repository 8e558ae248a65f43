# Grafting without the attention-guided loss.
_base_ = "ablation_full.py"

model = dict(train_cfg=dict(attention_weight=0))
