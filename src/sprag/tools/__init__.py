"""The tools that an agent with a workspace gets."""

from sprag.tools.files import edit_file, read_file, write_file
from sprag.tools.shell import run_bash

BUILT_IN = (run_bash, read_file, write_file, edit_file)

INSTRUCTIONS = """You work on the files in the current folder, your workspace, by calling tools. Use relative paths.
Do the work yourself, then check it by running it. Report only what tool results have shown you.
When you have finished, or can't go on, say so briefly and plainly."""
