"""What the driver prepares: the traced network, its stages and their schedules."""
