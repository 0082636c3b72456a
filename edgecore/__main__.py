"""`python -m edgecore`."""

from edgecore.cli import main

main()
