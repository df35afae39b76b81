"""Each module measures one thing, against its peer if it has one. `python -m benchmarks [NAME...]` runs them."""
