from servers import hub

__all__ = ["hub"]
