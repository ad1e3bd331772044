"""Claude Code's hooks and names."""
