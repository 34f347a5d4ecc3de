"""What the gRPC client and the servers have in common."""
