"""Opening a source, measuring its images, and reading them ahead of their use.

Bad files, staging and packing belong here, and augmentation does not.
"""
