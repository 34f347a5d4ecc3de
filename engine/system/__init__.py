"""The host and the device on which a rank runs."""
