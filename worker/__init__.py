"""One rank: how it joins its group, hears from the driver and steps. Nothing here knows about Ray."""
