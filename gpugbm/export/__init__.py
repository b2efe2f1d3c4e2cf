"""A model in forms that other tools read. Their libraries are imported only when needed."""
