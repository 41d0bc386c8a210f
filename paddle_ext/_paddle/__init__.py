"""Paddle's private names and the differences between its versions. Nothing here knows of our ops or layers."""
