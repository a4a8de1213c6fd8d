"""Stores: files that hold many images, and are read in place.

Each kind is a module with `parts(path, split, listing)`, which yields the `Part`s of one file.
"""
