"""A client for image registries. The embedded store pulls with it, and cloudcore reads images for devices."""
