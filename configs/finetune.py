# Fine-tunes the default model on your own pairs.
_base_ = ["_base_/shipped_model.py", "_base_/fine_tuning.py"]

load_from = "wigseg://shipped"
crops_per_photo = 4
