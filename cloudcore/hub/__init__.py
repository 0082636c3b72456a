"""The cloud end of every session."""
