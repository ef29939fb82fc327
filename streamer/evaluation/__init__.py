"""Compares policies on files, through the code that the worker runs."""
