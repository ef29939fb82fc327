"""What the commands do to a running deployment. Each function returns data, and prints nothing."""
