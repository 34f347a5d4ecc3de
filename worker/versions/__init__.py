"""A rank's weights through their updates: for our own decoder, and for transformers' modules."""
