"""One module for each op. Its functions take checked arguments, and run a kernel or else its twin.

A twin is the same function made of stock Paddle ops, for devices that have no kernel.
"""
