"""Keeps the images that are needed pinned, and releases the pins and bases of the others after a time.

keeper      the loop, and what a pre-pull job calls
needed      which images are needed, and whether that is known
records     what is stored
left_bases  the bases, once the flag is removed
labels      the pins in containerd
sandbox     the runtime's sandbox image

The last two load grpclib, so only a device with a runtime and a pin or a base imports them.
"""
