"""Source videos, the clip store, and the clips cut from it."""
