"""Serving blocks from input of any size, and mapping over them on any backend."""
