"""Where an asset's source file comes from, and which revision of it counts."""
