"""What a line of shell does, as far as its words tell."""
