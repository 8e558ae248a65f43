custom_imports = dict(imports=["wigseg.engine"])
default_scope = "mmseg"
runner_type = "SafeRunner"

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=20),
    checkpoint=dict(type="SafeCheckpointHook", interval=1, max_keep_ckpts=2, save_best="Sm"),
    pictures=dict(type="PictureHook"),
)
visualizer = dict(
    type="Visualizer", vis_backends=[dict(type="LocalVisBackend"), dict(type="TensorboardVisBackend")]
)
env_cfg = dict(mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0), dist_cfg=dict(backend="nccl"))
log_processor = dict(window_size=20)
randomness = dict(seed=0)
