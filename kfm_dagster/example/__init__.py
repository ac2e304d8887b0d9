"""An example: NOAA Storm Events in Kansas, and heritage sites behind a mask. Start at definitions.py."""
