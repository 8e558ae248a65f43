"""WiGNet and the pretrained encoders."""
