"""Running one Python function either op by op, or traced and compiled."""
