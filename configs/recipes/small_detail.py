# The small model: its context branch learns larger inputs, while the detail branch learns its features.
_base_ = ["../_base_/small_model.py", "../_base_/detail_recipe.py"]

model = dict(
    init_cfg=[
        dict(type="Pretrained", checkpoint="work_dirs/small_context/best.pth"),
        dict(
            type="Pretrained", checkpoint="work_dirs/detail_pretraining/best.pth", parts=("detail", "decoder")
        ),
    ],
    losses=[
        dict(type="CoarseLoss", boundary_gain=5, weight=2),
        dict(type="MultiMaskLoss"),
        dict(type="MaskLoss"),
        dict(type="SideLoss", weight=0.125),
        dict(type="EdgeLoss"),
        dict(type="GradientLoss"),
        dict(type="SettledLoss"),
        dict(type="AttentionLoss"),
    ],
    train_cfg=dict(norm_momentum=0.02, view_sizes=(252, 336, 336, 392)),
)

crops_per_photo = 4
pipeline = [
    *_base_.before_split[:2],
    dict(type="PasteObjects", backgrounds="data/backgrounds", p=0.08, empty=0.035),
    *_base_.before_split[2:],
    dict(_base_.split, ratios=(1, 8)),
    *_base_.after_split,
]
train_dataloader = dict(batch_size=4, sampler=dict(type="InfiniteSampler"), dataset=dict(pipeline=pipeline))
optim_wrapper = dict(
    optimizer=dict(lr=8e-4),
    paramwise_cfg=dict(custom_keys={"context.backbone": dict(lr_mult=0.04, muon=False)}),
)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=250, val_interval=250)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=100))
log_processor = dict(by_epoch=False)
randomness = dict(seed=1)  # Other images than the first step began with.
