"""Programs to run, read and copy: ``python -m dppdist.examples.quickstart``."""
