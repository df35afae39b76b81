"""Networks that turn an image into a grid of codes, and back."""
