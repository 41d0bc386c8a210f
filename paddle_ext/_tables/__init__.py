"""Training tables by their touched rows. The rows belong to the table, and Paddle only ever holds a dense gradient."""
