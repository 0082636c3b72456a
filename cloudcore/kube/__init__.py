"""The kit that every controller is built on: one client, one informer, one work queue."""
