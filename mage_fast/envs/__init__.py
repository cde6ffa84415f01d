"""Environments: text in and out. They know their own game, and nothing of tokens, memory or torch."""
