"""What a run is asked to do: the settings, their defaults, presets, files and flags."""
