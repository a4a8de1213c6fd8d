"""The torchvision backend, which is slow and simple.

The tests compare the other backends with it.
"""
