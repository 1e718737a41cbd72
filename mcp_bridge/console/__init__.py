"""The web console: static pages, and the JSON API that they use."""
