"""What cloudcore serves over HTTPS."""
