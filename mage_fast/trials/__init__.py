"""Trials: which tasks are played, what the model is shown, and the order of play and reflection."""
