# A frozen, pretrained CNN is added to WiGNet's stages, and is grafted instead of the context.
_base_ = "ablation_full.py"

model = dict(cnn=dict(backbone=dict(type="ResNetFront", pretrained=True), joins="stages"))
