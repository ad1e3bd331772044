"""A complete application on Sprag's public API: an agent reviews structural reports against a building code."""
