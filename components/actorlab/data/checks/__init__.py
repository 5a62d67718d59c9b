"""What a dataset must satisfy, as Great Expectations."""
