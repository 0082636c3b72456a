"""Images on the device: two back ends behind one interface, and the pre-pull work that uses them."""
