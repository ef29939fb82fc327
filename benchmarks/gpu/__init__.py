"""`make gpu`: checks a GPU's results against the CPU's, and times embedding on it. See docs/gpu.md."""
