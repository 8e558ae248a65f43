"""The modules between the backbones and the mask."""
