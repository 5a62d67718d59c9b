"""The stage graph, and the work that commands do in a workspace."""
