"""Holding all delivery, as after a restore."""
