"""The DALI backend, which is the default on an NVIDIA GPU.

The same graphs also run on a CPU.
"""
