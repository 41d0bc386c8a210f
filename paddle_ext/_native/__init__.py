"""Builds, loads and calls the C++ op library."""
