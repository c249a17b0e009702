"""The built-in ops, by family. Each class has its shape rule, its kernel and its gradient.

Importing a module registers its ops. The functions at its end are how users call them, and
describe the ops whose classes do not.
"""
