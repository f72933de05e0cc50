"""What a fit keeps of each cell, and what is read from that."""
