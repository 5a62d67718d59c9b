"""Small parts that every layer shares, such as errors, atomic writes and paths. None of them imports torch."""
