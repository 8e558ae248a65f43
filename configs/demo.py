# A miniature of the reference config, from random weights, for the scenes of `wigseg demo`.
_base_ = "wignet_grafting_folder.py"

model = dict(
    view_size=128,
    context=dict(backbone=dict(out_indices=(1, 2), pretrained=False)),
    context_head=dict(channels=(64, 32, 32), attention_layers=1),
    detail=dict(
        backbone=dict(arch=dict(_delete_=True, channels=(16, 32), blocks=(2, 2)), drop_path_rate=0),
        pretrained=None,
    ),
    grafting=dict(window_size=8),
    decoder=dict(stride=8, channels=32, fine_channels=16),
    # A context branch that trains from random weights for a minute gains nothing from these two.
    train_cfg=dict(widest_error=None),
    test_cfg=dict(second_look=False, tile=96, halo=16),
)

crop_size = 128
train_dataloader = dict(batch_size=4, num_workers=0)
val_dataloader = dict(num_workers=0)
test_dataloader = dict(num_workers=0)
optim_wrapper = dict(type="MixedPrecisionWrapper", optimizer=dict(lr=3e-3))
train_cfg = dict(max_epochs=20, val_interval=10)
