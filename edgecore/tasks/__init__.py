"""Runs lists of tasks on the device, from a journal. Loaded only with --allow-tasks."""
