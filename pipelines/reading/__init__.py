"""Getting the bytes of numbered images from storage, ahead of their use.

Retries, bad files, staging and packing belong here, and augmentation does not.
"""
