"""From a graph and its arrays to calls that run: lowering, scheduling, memory and binding."""
