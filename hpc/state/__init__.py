"""A run's state: who owns it, how it is doing, why it failed, and whether it starts again.

`lifecycle.py` makes the decisions, and the run folder records them.
"""
