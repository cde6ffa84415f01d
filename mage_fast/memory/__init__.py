"""How much memory a run needs, and the fastest way to fit it into what there is."""
