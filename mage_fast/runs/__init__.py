"""A run: its loop, evaluation, folder and display."""
