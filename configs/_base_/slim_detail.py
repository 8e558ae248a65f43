# The detail branch of every included model: a slim WiGNet, its grafting and its decoder.
model = dict(
    type="GraftingSegmentor",
    detail=dict(
        backbone=dict(type="WiGNet", arch=dict(channels=(32, 64, 96), blocks=(2, 2, 1)), always_shift=True),
        mean=(0.5, 0.5, 0.5),
        std=(0.25, 0.25, 0.25),
    ),
    grafting=dict(window_size=8),
    decoder=dict(stride=16, fine_channels=32, pixel_channels=32),
    coarse_gain=2,
    train_cfg=dict(edge_weight=0.5, gradient_weight=5, settled_weight=0.05, rehearse=0.3, widest_error=24),
    test_cfg=dict(second_look=True, tile=96, halo=16),
)
