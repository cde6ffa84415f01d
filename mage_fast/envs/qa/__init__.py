"""Multi-hop questions, answered by searching a pool of paragraphs."""
