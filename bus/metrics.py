"""What both programs count about the link."""

from prometheus_client import Counter

DROPPED_FRAMES = Counter("kubetether_dropped_frames", "Frames that were dropped unread.", ["cause"])
