"""Search for the best plan within a size budget or a KL limit."""
