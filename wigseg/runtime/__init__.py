"""From an image to a mask, with a trained model."""
