"""Bring faults on one run at seeded moments, and compare it with an unbroken run.

    slurm/test-cluster.sh up
    python -m benchmarks.chaos --on slurm --seed 3 --faults 30 --tally tally.jsonl

It needs root, to break the test cluster. The run itself belongs to the cluster's ordinary user. A
seed always gives the same method, faults and moments, so a failure can be replayed. Parts with
different seeds add up in the tally.
"""
