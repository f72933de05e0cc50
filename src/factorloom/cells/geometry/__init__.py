"""Each cell's extent and grid, and the block that holds them."""
