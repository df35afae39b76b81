"""How close drawn pictures are to real ones."""
