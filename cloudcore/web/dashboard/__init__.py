"""A read-only web page about the fleet. All that it shows is read from Kubernetes, so any replica serves it."""
