"""The model and its fit, as plain functions of blocks. docs/cells-model.md has the equations."""
