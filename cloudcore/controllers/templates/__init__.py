"""Tells people what is wrong with a template. `cloudcore.templates` fills them in."""
