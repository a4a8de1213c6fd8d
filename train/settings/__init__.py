"""The recipe's keys for learning, and the checks that run before the queue.

Nothing here imports torch, so it all runs on a login node.
"""
