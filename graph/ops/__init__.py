"""The built-in ops. Importing a module registers its ops."""
