"""`python -m modelport.cli`."""

from .main import main

main()
