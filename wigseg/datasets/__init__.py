"""Datasets of images and masks. Only `dataset` and `transforms` import torch."""
