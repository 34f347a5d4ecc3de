"""`shardstep serve`. A new HTTP route goes in http/routes.py, and a new gRPC method in grpc/service.py."""
