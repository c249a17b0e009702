"""What a worker runs: loading rows, training steps, and the gradient all-reduce."""
