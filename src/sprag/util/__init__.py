"""Text, paths, settings files and other programs. Nothing here knows what a run is."""
