# No prior, and grafting without the attention-guided loss.
_base_ = "ablation_no_prior_full.py"

model = dict(train_cfg=dict(attention_weight=0))
