"""What passes between ranks: exchanges, replicated tables and sharded ones."""
