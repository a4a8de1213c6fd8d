"""Loading data: where the images are, which go in each batch, and how their views are rendered.

`loader.py` joins these parts, and the sub-packages hold them.
"""
