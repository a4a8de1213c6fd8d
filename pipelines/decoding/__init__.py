"""From a file's bytes to the pixels that a run takes.

Nothing here opens a file.
"""
