"""What a function really reads: found in its code, watched while it runs, and checked later."""
