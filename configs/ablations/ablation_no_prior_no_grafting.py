# No prior, and the two branches' features are only concatenated.
_base_ = "ablation_no_prior_full.py"

model = dict(grafting=None)
