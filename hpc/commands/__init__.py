"""The commands that need no torch, with one module for each.

`hpc/catalog.py` lists them, and `as_job.py` gives other commands their `--submit` flag.
"""
