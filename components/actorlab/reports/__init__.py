"""HTML reports, terminal tables and annotated images."""
