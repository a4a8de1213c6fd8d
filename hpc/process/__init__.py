"""How one of our processes talks to the outside: log lines, progress, heartbeats and signals.

These modules are used on the login node, by supervisors and by trainers alike.
"""
