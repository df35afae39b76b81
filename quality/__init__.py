"""Each family's demo against its bar. To add a family, add a module of its name; `__main__` says what it holds."""
