"""The files that we keep on shared storage: run folders, and the user's cache.

Code that makes reading and writing safe on a network file system belongs here.
"""
