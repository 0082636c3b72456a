"""What both ends agree on about images: a layer's compression, its recipe, and what a device asks for."""
