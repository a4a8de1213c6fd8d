"""One task of a job, on the host: starting a rank's program and watching it until it ends.

The local launcher, which starts such tasks without Slurm, is here too.
"""
