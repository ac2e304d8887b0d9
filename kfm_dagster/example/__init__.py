"""The Kansas storm pipeline."""
