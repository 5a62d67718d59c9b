"""Scorers for `actorlab score`, with one module for each benchmark's file format."""
