"""Reading and writing images, masks and videos, and the guarded result writer. It imports no torch."""
