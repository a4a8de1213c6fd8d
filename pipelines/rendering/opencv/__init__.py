"""The OpenCV backend, which renders uint8 views on the host in worker processes.

It is the default wherever there is no NVIDIA GPU.
"""
