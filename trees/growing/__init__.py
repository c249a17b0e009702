"""Deciding the structure and the leaf values of one tree. The backend does the work on rows."""
