"""Shared storage on S3: paths, the connection, the lease, and each node's cache."""
