"""The worker, and the links and collectives between workers. Internal."""
