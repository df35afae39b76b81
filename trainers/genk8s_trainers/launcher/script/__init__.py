"""Running an unchanged script as torchrun would, and keeping its output folder in the run."""
