class CannotStart(Exception):
    """A test server cannot be installed or started on this machine."""
