"""Looking for the best settings: what to try next, and what has been tried."""
