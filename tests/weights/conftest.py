from servers import drive, hub

__all__ = ["drive", "hub"]
