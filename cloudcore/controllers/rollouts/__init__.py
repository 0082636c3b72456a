"""EdgeRollout: decides which version of an object each node gets, and moves the nodes to a new one in waves."""
