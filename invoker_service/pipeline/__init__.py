"""The request path, from authorization through the policies to a backend."""
