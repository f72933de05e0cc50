"""What is written: the model file, the folder of results, and arrays kept on disk."""
