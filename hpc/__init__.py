"""Recipes, run folders, Slurm and containers. Nothing here imports torch or DALI."""

__version__ = "0.1.0"
