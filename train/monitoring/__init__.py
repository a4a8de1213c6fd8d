"""What a run records and reports as it trains: metrics, bad files, slow ranks and timings.

Nothing here changes what the model learns.
"""
