"""Turning images into views: the random choices, and the backends that carry them out.

`orders.py` makes the choices, `interface.py` declares a backend, and `backends.py` lists them.
"""
