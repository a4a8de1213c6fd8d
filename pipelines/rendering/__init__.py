"""Turning images into views: the random choices, and the backends that carry them out.

Each backend is a sub-package with the modules `crops` and `foveated`.
"""
