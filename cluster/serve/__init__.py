"""What the gRPC and HTTP servers share: keys, TLS, the way into the pool, metrics and traces."""
