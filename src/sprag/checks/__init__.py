"""Hooks, guards and approvals. Each is a `Check`, and `layer.py` drives them all."""
