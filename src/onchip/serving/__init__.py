"""A model behind HTTP: the app, its limits, request batching, and the page."""
