"""The cluster side: works out what each node should hold, and delivers it."""
