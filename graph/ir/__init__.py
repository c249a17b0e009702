"""The intermediate representation: nodes, types, the op registry, shape inference and JSON."""
