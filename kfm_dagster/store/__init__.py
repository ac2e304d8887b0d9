"""Artifacts, stored by content, and the codecs that turn values into them."""
