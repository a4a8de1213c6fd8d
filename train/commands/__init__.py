"""The commands that need a model, with one module for each.

Those that take --submit import torch only when they do the work themselves.
"""
