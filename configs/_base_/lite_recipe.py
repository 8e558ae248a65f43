# The shared settings of the steps that train the lite model.
_base_ = ["lite_model.py", "recipe.py"]

views = [
    dict(type="Reframe", trim=0.6, most=0.15),
    dict(type="VaryView", closer=0.35, bare=0.04, tiny=0.08, flip=0),
]
