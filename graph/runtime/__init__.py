"""From a symbol and its arrays to something that runs."""
