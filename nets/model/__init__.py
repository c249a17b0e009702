"""The trained network: its input scaling, prediction and export."""
