"""Molecules and outlines, from any instrument's files or any table."""
