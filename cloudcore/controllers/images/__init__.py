"""Serves images to nodes over the link. `cloudcore.images` reads the registries and plans the transfers."""
