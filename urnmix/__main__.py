"""``python -m urnmix``."""

from urnmix.cli import main

main()
