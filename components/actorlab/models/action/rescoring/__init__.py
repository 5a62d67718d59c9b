"""Rules that change a model's scores by where people stand."""
