"""The driver's code that imports Ray."""
