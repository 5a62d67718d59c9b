"""Running work on Ray: the cluster, its resources, one executor, and the jobs that use it."""
