# GIPCOL: teaches --phrase and --describe your own attribute–object vocabulary.
# docs/selecting.md explains the directory that --data names.

model = dict(type="Gipcol", graph_layers=2)  # With 0, only the prefix learns.

train_cfg = dict(
    steps=60,
    batch_size=4096,  # A step's cost depends on the number of pairs, and hardly on this.
    prefix_rate=1e-2,
    graph_rate=3e-3,
    # The fractions that are excluded from training, for `wigseg test`.
    held_out_photos=0.2,
    held_out_pairs=0.2,
)

# Paths are within data_root.
train_dataloader = dict(dataset=dict(data_root="data", labels="labels.csv", photos="images", masks="masks"))
test_dataloader = train_dataloader

randomness = dict(seed=0)
