"""One executable file for each job; `cli.py` lists them."""
