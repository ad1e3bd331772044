"""`python -m sprag`."""

from sprag.cli import main

main()
