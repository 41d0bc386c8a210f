"""Builds and loads the C++ op library."""
