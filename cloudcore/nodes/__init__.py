"""Edge devices as Nodes."""
