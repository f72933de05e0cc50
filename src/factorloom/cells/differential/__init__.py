"""Tests of genes: which have a pattern, and which differ between groups of cells."""
