import sys

# The toy is also used as a user's code, whose files import each other by their bare names.
sys.path.extend(__path__)
