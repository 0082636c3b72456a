"""Duplex byte streams inside a session, which either end may open. `table.py` has those of one session."""
