"""Video in, people and actions out."""
