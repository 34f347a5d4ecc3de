"""Models outside our own families, on transformers' modules with our paged attention. Loaded only for them."""
