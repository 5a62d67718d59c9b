"""Complete settings files."""
