"""The work on rows and histograms: the `Backend` protocol, and an implementation per device."""
