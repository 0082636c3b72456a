"""The device side: keeps a store equal to what the cloud wants, and serves it locally."""
