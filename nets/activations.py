"""The ops that can be named as an activation, in a layer or in the settings of an `MLP`."""

ACTIVATIONS = ("relu", "gelu", "tanh", "sigmoid", "softplus")
