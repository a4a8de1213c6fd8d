"""What names and shapes mean by convention: an array's axes, a set's splits, masks and bands.

Each module takes the single usual reading, or else raises an error that names the key to set.
"""
