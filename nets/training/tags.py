"""All the messages of a step have its stamp. These tags tell them apart."""

_VALUES, _GRADIENTS, _WEIGHTS, ROWS, NORM = (kind << 56 for kind in range(5))


def tag_values(lane: int) -> int:
    """Return the first tag of the values that a lane, or a block being scored, sends on."""
    return _VALUES + (lane << 24)


def tag_gradients(bucket: int, first_lane: int) -> int:
    return _GRADIENTS + (bucket << 24) + first_lane


def tag_weights(bucket: int) -> int:
    return _WEIGHTS + bucket
