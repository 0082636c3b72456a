"""Tells the owner of an object outside `--watch-namespace` why it is not served. Start at `controller`."""
