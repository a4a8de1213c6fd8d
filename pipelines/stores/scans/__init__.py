"""DICOM, NIfTI and FITS files as a source.

Their headers are read once, into the index. After that, a read opens one file for a moment.
"""
