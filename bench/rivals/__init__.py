"""What we are timed against, each at its best settings."""
