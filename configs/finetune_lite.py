# Fine-tunes the lite model on your own pairs.
_base_ = ["_base_/lite_model.py", "_base_/fine_tuning.py"]

load_from = "wigseg://lite"
model = dict(context=dict(backbone=dict(frozen=("stem", "stages"))))
crops_per_photo = 2
