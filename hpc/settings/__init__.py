"""Recipes: reading YAML and overrides into typed, checked dataclasses.

The keys for launching are declared here, and the others in each package's `config.py`.
"""
