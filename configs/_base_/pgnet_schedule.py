# PGNet's schedule. The pretrained transformer has a tenth of this learning rate.
optim_wrapper = dict(
    type="OptimWrapper", optimizer=dict(type="SGD", lr=0.03, momentum=0.9, weight_decay=5e-4, nesterov=True)
)
param_scheduler = [dict(type="WarmupCosineLR", warmup=0.5, by_epoch=False)]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=32, val_interval=2)
val_cfg = dict()
test_cfg = dict()
