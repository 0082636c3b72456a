"""`python -m cloudcore`."""

from cloudcore.cli import main

main()
