"""The command line: the only code that prints."""

from leansvm.cli.commands import main

__all__ = ["main"]
