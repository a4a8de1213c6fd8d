"""A run's state: who owns it, how it is doing, why it failed, and whether it starts again.

`lifecycle.py` prepares its folder, and `attempts.py` begins and closes each start of its ranks.
"""
