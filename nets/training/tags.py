"""The tags that tell the messages of one step apart, since they all have its stamp."""

_VALUES, _GRADIENTS, _WEIGHTS, SPARSE_TAG, NORM_TAG = (kind << 56 for kind in range(5))


def tag_values(micro_batch: int) -> int:
    """Return the first tag of the values that a micro-batch, or a scored block, sends on."""
    return _VALUES + (micro_batch << 24)


def tag_gradients(bucket: int, first_micro_batch: int) -> int:
    return _GRADIENTS + (bucket << 24) + first_micro_batch


def tag_weights(bucket: int) -> int:
    return _WEIGHTS + bucket
