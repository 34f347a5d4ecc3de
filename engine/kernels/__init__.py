"""The operations that the decoder is made of: one interface, and its backends."""
