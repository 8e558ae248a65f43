# The lite model's context branch, distilled from the large one's.
_base_ = ["../_base_/lite_model.py", "../_base_/context_recipe.py"]

model = dict(
    context=dict(backbone=dict(pretrained=True, frozen=())),
    detail=None,
    losses=[
        dict(type="CoarseLoss", boundary_gain=5),
        dict(
            type="DistillationLoss", teacher="work_dirs/large_context/best.pth", channels=(256, 512), weight=2
        ),
    ],
    train_cfg=dict(_delete_=True, view_sizes=(256, 288)),
)

train_dataloader = dict(batch_size=48)
optim_wrapper = dict(
    optimizer=dict(lr=3e-3), paramwise_cfg=dict(custom_keys={"context.backbone": dict(lr_mult=0.1)})
)
train_cfg = dict(max_epochs=20, val_interval=20)
