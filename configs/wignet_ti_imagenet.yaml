# The authors' ImageNet recipe for WiGNet-Ti, for timm's train.py on 8 GPUs.
model: wignet_ti
model_kwargs: {pos_embed: true}
num_classes: 1000
img_size: 256
batch_size: 128 # For each GPU. The learning rate assumes 1,024 in total.
workers: 8
amp: true

opt: adamw
opt_eps: 1.0e-8
weight_decay: 0.05
sched: cosine
lr: 2.0e-3
epochs: 300
warmup_epochs: 20
warmup_lr: 1.0e-6
model_ema: true
model_ema_decay: 0.99996

aa: rand-m9-mstd0.5-inc1
mixup: 0.8
cutmix: 1.0
reprob: 0.25
remode: pixel
smoothing: 0.1
drop_path: 0.1

# Defaults of the authors' script that differ from timm's.
min_lr: 1.0e-5
cooldown_epochs: 10
dist_bn: ""
