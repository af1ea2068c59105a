"""Generates the built-in data: pictures of shapes, with captions and questions."""
