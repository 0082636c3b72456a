"""The checks of `cloudcore check`: what in a cluster would harm devices, or be harmed by them.

A check is a function of a `Survey` that fills in a `Result`. To add one, list it in `runner.py` and in `CheckName`.
No check reads a Secret, and only `daemon_sets.fix` changes anything. Only `cloudcore.cli` imports this package.
"""
