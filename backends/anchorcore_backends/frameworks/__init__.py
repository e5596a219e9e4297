"""Every use of a framework's private API. Each module imports its framework when it is loaded."""
