"""A transformers decoder with our attention and head."""
