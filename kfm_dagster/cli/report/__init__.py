"""The page that `kfm report` writes."""
