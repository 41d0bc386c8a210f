"""Training tables by their touched rows. A table's gradient is settled once, when the backward pass ends."""
