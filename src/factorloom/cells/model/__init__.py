"""The model and its fitting loop: plain functions over blocks and shared parameters."""
