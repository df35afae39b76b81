"""The model families that ship with genk8s, one folder each. They are found through entry points."""
