"""The intermediate representation: nodes, ops, types, and shape inference."""
