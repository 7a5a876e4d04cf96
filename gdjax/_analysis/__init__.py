"""Looks at a loss or its parameters without training them."""
