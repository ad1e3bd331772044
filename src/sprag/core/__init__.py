"""The loop and the few types that it needs. Nothing here imports the rest of Sprag."""
