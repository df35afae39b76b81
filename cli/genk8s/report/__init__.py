"""One self-contained HTML page about one or several runs, from their stores alone."""
