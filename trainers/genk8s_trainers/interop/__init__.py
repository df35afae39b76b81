"""Weights and configs that come from other projects, or go to them."""
