"""Parameters, FLOPs, time and memory of each submodule of a model."""
