"""The release number, which a cluster's workers must share with the client."""

__version__ = "0.3.0.dev0"
