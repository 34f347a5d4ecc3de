"""What a model is, and how it is split over ranks, as plain data. The driver uses it too, so it imports no torch."""
