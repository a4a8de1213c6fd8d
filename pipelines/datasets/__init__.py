"""Whole data sets: the published ones, the index of a set of files, and checks before a job.

The layouts of image files are in `pipelines.formats`.
"""
