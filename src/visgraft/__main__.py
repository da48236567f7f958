"""`python -m visgraft`, the form that torchrun starts."""

from visgraft.cli.app import main

main()
