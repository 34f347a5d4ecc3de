"""What the gRPC and HTTP servers share: the gateway to the driver, keys, limits, metrics and traces."""
