"""The stages that `lifecycle.operate` is made of."""
