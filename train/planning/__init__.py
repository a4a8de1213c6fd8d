"""What a run will need of each GPU, and how to shard and recompute it so that it fits.

Nothing here takes a GPU, talks to another rank while it traces, or holds a model's weights.
"""
