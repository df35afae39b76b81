"""Images and charts for people to look at."""
