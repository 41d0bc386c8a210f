"""Training tables by their touched rows. The rows belong to the table, and Paddle never sees them."""
