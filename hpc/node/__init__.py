"""One compute node: its container runtime, network, NCCL settings, cgroups and processes.

Nothing here calls Slurm.
"""
