# The shared settings of the steps that train the default model.
_base_ = ["shipped_model.py", "recipe.py"]

# Steps 5 and 6 share cached features: every second sample, with a crop that step 1 did not use.
new_view = dict(type="VaryView", closer=0.6, bare=0.15, tiny=0.25, flip=0.9, seed=0)
every_second = list(range(0, 10053, 2))
