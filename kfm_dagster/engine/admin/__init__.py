"""What an operator asks for, outside any step."""
