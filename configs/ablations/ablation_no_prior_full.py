# PGNet's setting: no prior, and one dense pass. Grafting with the attention-guided loss.
_base_ = "ablation_full.py"

model = dict(
    use_prior=False,
    train_cfg=dict(settled_weight=0, rehearse=0, widest_error=None),
    test_cfg=dict(passes=(), dense=True),
)
