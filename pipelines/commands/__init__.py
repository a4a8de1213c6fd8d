"""The commands that work on a data set alone, with one module for each.

`hpc/catalog.py` lists them.
"""
