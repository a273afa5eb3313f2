"""`python -m leansvm`."""

from leansvm.cli import main

if __name__ == "__main__":
    main()
