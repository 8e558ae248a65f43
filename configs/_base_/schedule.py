optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="MuonAdamW", lr=1e-3, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(
        custom_keys={"context.backbone": dict(lr_mult=0.1)}, norm_decay_mult=0, bias_decay_mult=0
    ),
    clip_grad=dict(max_norm=5),
)
# It takes its length from train_cfg.max_epochs.
param_scheduler = [dict(type="WarmupCosineLR", warmup=0.05, by_epoch=False)]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=60, val_interval=2)
val_cfg = dict()
test_cfg = dict()
