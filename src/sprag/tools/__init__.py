"""The tools that an agent with a workspace gets."""

from sprag.tools.files import edit_file, read_file, write_file
from sprag.tools.shell import run_bash

BUILT_IN = (run_bash, read_file, write_file, edit_file)

INSTRUCTIONS = """You work on the files in the current folder, your workspace, by calling tools. Use relative paths.
If a call fails, read the error and correct the call. Run code that you have written, to check it.
Report only what tool results have shown you. When the task is done, stop and say so."""
