"""From rewards to one advantage per row."""
