"""The features that `Auto` derives: what they are, how rows get them, and which to try."""
