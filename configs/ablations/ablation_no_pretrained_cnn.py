# The control for ablation_cnn_in_stages: the context's features are grafted.
_base_ = "ablation_cnn_in_stages.py"

model = dict(cnn=None)
