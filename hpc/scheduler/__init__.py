"""Slurm: the batch script, its client programs, partitions, and which rank gets which GPU.

Anything that depends on Slurm's options or variables belongs here.
"""
