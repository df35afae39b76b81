"""Using a stored run: loading its model, sampling, importing and exporting."""
