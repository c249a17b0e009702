"""`Auto`: a model family that searches over the other two, and blends what it keeps."""
