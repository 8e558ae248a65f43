# Concatenation on that finer grid.
_base_ = "ablation_fine_grafting.py"

model = dict(grafting=None)
