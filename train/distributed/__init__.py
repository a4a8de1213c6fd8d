"""One rank among several: binding its device, connecting to the others, and collectives.

Code that communicates between ranks and knows nothing of the loss belongs here.
"""
