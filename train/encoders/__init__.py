"""The model: building it, loading its first weights, and saving and exporting it.

How it learns is in `train.learning`.
"""
