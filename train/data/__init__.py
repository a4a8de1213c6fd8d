"""A run's images and targets, and the facts about them that it settles at its start.

How images are read and rendered is in `pipelines`.
"""
