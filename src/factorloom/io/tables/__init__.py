"""Table files as people save them, to columns of numbers and labels."""
