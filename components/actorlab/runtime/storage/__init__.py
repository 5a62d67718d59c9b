"""S3, and each node's cache of it."""
