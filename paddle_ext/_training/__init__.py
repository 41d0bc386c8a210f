"""What joins our tables to Paddle's optimizers, clipping, scalers and DataParallel."""
