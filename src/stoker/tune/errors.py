from stoker.errors import StokerError


class NotFiniteError(StokerError):
    """Training diverged."""
