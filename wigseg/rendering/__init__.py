"""Binarization, matting and compositing: from a probability mask to a cut-out. It imports no torch."""
