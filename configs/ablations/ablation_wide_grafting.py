# Grafting's keys and values are the context's features, in a window four times as wide as the queries'.
_base_ = "ablation_no_attention_loss.py"

model = dict(grafting=dict(type="WideGrafting", dilation=4))
