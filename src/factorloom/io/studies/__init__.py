"""Samples-by-features tables and their sample sheets."""
