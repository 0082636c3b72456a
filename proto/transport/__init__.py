"""One ordered, encrypted session over a broker that may lose, repeat and reorder messages.

From the bottom up: frames, pieces with their window, channels, session, and then dialer (edge) and listener (cloud).
It imports only proto's top-level modules.
"""
