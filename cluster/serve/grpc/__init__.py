"""The gRPC server. Its methods are in service.py, and its client is cluster/client.py."""
