"""The trained ensemble: its nodes, prediction and explanation."""
