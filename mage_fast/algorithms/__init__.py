"""What an iteration collects and how it learns from that, for each `--algo`."""
