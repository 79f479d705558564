"""Speed measurements. They need a GPU."""
