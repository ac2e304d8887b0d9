"""Labels, FAIR+CARE and the protection of locations."""
