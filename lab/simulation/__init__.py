"""A seeded simulation of one node and the cloud, on the production state machines of `proto/`.

Only the world is simulated: the clock, the broker, the disk and the cipher. A seed replays its run exactly.
"""
