"""The tools that an agent with a workspace gets."""
