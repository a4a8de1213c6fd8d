"""A Source for each way of storing images: files, arrays, Parquet and a user's own Dataset.

`pipelines.formats` decides which one reads a path.
"""
