"""Reading and writing videos and animated images."""
