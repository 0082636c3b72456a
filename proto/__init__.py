"""What both ends agree on. No I/O, no clock, no asyncio: time comes in as an argument."""
